# Publishes a tag: the archives, the image and the chart, each with its provenance. A run by hand only builds the archives.
name: release
on:
  push:
    tags: ["v*"]
  workflow_dispatch:
permissions:
  contents: read
env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  archive:
    strategy:
      fail-fast: false
      matrix:
        # A guided build runs the binary, so each is built on its own architecture.
        include:
          - {target: x86_64-unknown-linux-gnu, runner: ubuntu-24.04}
          - {target: aarch64-unknown-linux-gnu, runner: ubuntu-24.04-arm, check: --demo-only}
          - {target: x86_64-unknown-linux-musl, runner: ubuntu-24.04, check: --demo-only}
          - {target: aarch64-unknown-linux-musl, runner: ubuntu-24.04-arm, check: --demo-only}
          - {target: x86_64-apple-darwin, runner: macos-15-intel, check: --demo-only}
          - {target: aarch64-apple-darwin, runner: macos-15, check: --demo-only}
    runs-on: ${{ matrix.runner }}
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - if: github.event_name == 'push'
        run: scripts/publish check "$GITHUB_REF_NAME" "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component llvm-tools --target "$TARGET"
      - if: endsWith(matrix.target, 'musl')
        run: sudo apt-get update && sudo apt-get install --yes musl-tools
      - uses: actions/setup-go@v6
        with: {go-version-file: bench/go.mod, cache: false}
      - uses: mamba-org/setup-micromamba@v2
        with: {init-shell: none, generate-run-shell: false}
      - run: scripts/release "$TARGET"
      - run: scripts/check-archive "target/dist/shardgate-$TARGET.tar.gz" ${{ matrix.check }}
      - uses: actions/upload-artifact@v4
        with: {name: "archive-${{ matrix.target }}", path: target/dist}

  publish:
    needs: archive
    if: github.event_name == 'push'
    runs-on: ubuntu-24.04
    permissions: {contents: write, packages: write, id-token: write, attestations: write}
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - uses: actions/download-artifact@v5
        with: {pattern: archive-*, merge-multiple: true, path: dist}
      - id: names
        run: echo "image=ghcr.io/${GITHUB_REPOSITORY,,}" >>"$GITHUB_OUTPUT"
      - uses: docker/login-action@v3
        with: {registry: ghcr.io, username: "${{ github.actor }}", password: "${{ github.token }}"}
      - uses: docker/setup-buildx-action@v3
      - id: tags
        uses: docker/metadata-action@v5
        with: {images: "${{ steps.names.outputs.image }}", tags: "type=semver,pattern={{version}}"}
      - id: image
        uses: docker/build-push-action@v6
        with:
          context: .
          # The image gets the very binaries of the archives.
          build-contexts: archives=dist
          platforms: linux/amd64,linux/arm64
          tags: ${{ steps.tags.outputs.tags }}
          labels: ${{ steps.tags.outputs.labels }}
          push: true
      - uses: actions/attest-build-provenance@v3
        with:
          subject-name: ${{ steps.names.outputs.image }}
          subject-digest: ${{ steps.image.outputs.digest }}
          push-to-registry: true
      - run: scripts/publish chart "$IMAGE" "$DIGEST" dist && helm push dist/*.tgz "oci://$IMAGE/chart"
        env:
          IMAGE: ${{ steps.names.outputs.image }}
          DIGEST: ${{ steps.image.outputs.digest }}
      - uses: actions/attest-build-provenance@v3
        with: {subject-path: "dist/*.tar.gz, dist/*.tgz"}
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes dist/*
        env:
          GH_TOKEN: ${{ github.token }}
