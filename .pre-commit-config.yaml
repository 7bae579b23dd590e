# `make hooks` creates .venv and installs these.
repos:
  - repo: local
    hooks:
      - id: check-fusion-scope
        name: check fusion_scope.md
        entry: .venv/bin/python hooks/check_fusion_scope.py
        language: system
        files: (^|/)fusion_scope\.md$
      - id: check-fusion-scope-selftest
        name: every gate rule still fires
        entry: .venv/bin/python hooks/check_fusion_scope.py --selftest
        language: system
        always_run: true
        pass_filenames: false
      - id: check-fusion-capture
        name: check profiler captures
        entry: .venv/bin/python hooks/check_fusion_capture.py
        language: system
        files: (^|/)(kernel_details|op_summary)[^/]*\.csv(\.gz)?$
      - id: check-fusion-review
        name: check verdict records
        entry: .venv/bin/python hooks/check_fusion_review.py
        language: system
        files: (^|/)fusion_records/.*\.json$
      - id: check-fusion-abi
        name: check tiling ABI
        entry: .venv/bin/python hooks/check_fusion_abi.py
        language: system
        files: ^fixtures/abi/
        require_serial: true
      - id: ruff
        name: ruff
        entry: .venv/bin/ruff check
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --check
        language: system
        types: [python]
