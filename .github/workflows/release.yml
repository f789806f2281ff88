name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write

jobs:
  draft:
    runs-on: ubuntu-24.04
    env:
      DOWNLOADS: ${{ github.server_url }}/${{ github.repository }}/releases/download/${{ github.ref_name }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Install Rust
        run: rustup toolchain install 1.95.0 --profile minimal && rustup default 1.95.0
      - name: Build the binaries, the images and the krew manifest
        run: |
          cargo xtask dist --arch amd64 --krew "$DOWNLOADS"
          cargo xtask dist --arch arm64 --krew "$DOWNLOADS"
      - name: Check that the tag is the version
        run: test -e "target/dist/svctrace-${GITHUB_REF_NAME#v}-linux-amd64.tar.gz"
      - name: Make a draft, for a maintainer to publish
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --draft --notes-file CHANGELOG.md target/dist/*
