name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  quick:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make lint test

  matrix:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - {python: "3.11", torch: 2.8.0}
          - {python: "3.14", torch: 2.16.0}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Install
        run: |
          grep -v '^torch==' constraints.txt > "$RUNNER_TEMP/constraints.txt"
          pip install --constraint "$RUNNER_TEMP/constraints.txt" --requirement tests/requirements-matrix.txt \
            --editable . 'torch==${{ matrix.torch }}'
      - run: make test-any-torch

  build:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: azure/setup-helm@v4
      - name: Read the version
        run: echo "VERSION=$(python -c 'import exporter; print(exporter.__version__)')" >> "$GITHUB_ENV"
      - name: Check that a tag names that version
        if: github.ref_type == 'tag'
        run: test "$GITHUB_REF_NAME" = "v$VERSION"
      - name: Build the wheel
        run: pip install build && python -m build
      - name: Build the chart
        run: helm lint helm/mfu-exporter && helm package helm/mfu-exporter --destination dist
      - name: Build the image
        run: |
          docker build --file contrib/payload/Dockerfile --tag "mfu-exporter-payload:$VERSION" .
          docker save --output "dist/mfu-exporter-payload-$VERSION.tar" "mfu-exporter-payload:$VERSION"
      - name: Keep the image's bill of materials
        run: |
          docker run --rm "mfu-exporter-payload:$VERSION" cat /payload/sbom.cdx.json \
            > "dist/mfu-exporter-payload-$VERSION.cdx.json"
      - uses: actions/upload-artifact@v4
        with:
          name: mfu-exporter-${{ env.VERSION }}
          path: dist
