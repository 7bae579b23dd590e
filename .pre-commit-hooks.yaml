- id: check-fusion-scope
  name: check fusion_scope.md
  description: Reject a malformed fusion_scope.md, with the line, the column and the fix.
  entry: check-fusion-scope
  language: python
  files: (^|/)fusion_scope\.md$
  # The hooks that read no capture share one small environment, without NumPy, pandas, pyarrow or pytest.
  additional_dependencies: &without_captures
    - --no-deps
    - charset-normalizer>=3.3
    - markdown-it-py>=3.0
    - mdurl
    - msgspec>=0.18.6
    - tomli>=2.0; python_version < '3.11'
    - tree-sitter>=0.23
    - tree-sitter-cpp>=0.23.4
- id: check-fusion-capture
  name: check profiler captures
  description: A committed capture must be qualified.
  entry: check-fusion-capture
  language: python
  files: (^|/)(kernel_details|op_summary)[^/]*\.csv(\.gz)?$
- id: check-fusion-review
  name: check verdict records
  description: Reject a verdict that its evidence does not carry.
  entry: check-fusion-review
  language: python
  files: (^|/)fusion_records/.*\.json$
  additional_dependencies: *without_captures
- id: check-fusion-abi
  name: check tiling ABI
  description: Generated tiling functions take every shape symbol of the graph in their folder, in order.
  entry: check-fusion-abi
  language: python
  files: (?i)(^|/)[^/]*(graph[^/]*\.(py|json|c|cc|cpp|cxx|h|hpp)|tiling[^/]*\.(c|cc|cpp|cxx|h|hpp)|asc_kernel\.py)$
  require_serial: true
  additional_dependencies: *without_captures
