"""Mathematics that models write out, as graph patterns. A backend says what to call for each."""
