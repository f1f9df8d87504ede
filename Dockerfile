# The image has the binary of the release archive, which takes two release builds. There are two quicker ways:
# `--build-context archives=FOLDER` takes an archive that exists, and `--build-arg BUILD=plain` builds once, without a profile.
ARG BUILD=guided

FROM rust:1.95-bookworm AS source
# What `shardgate --version` names.
ARG SHARDGATE_COMMIT
WORKDIR /src
COPY Cargo.toml Cargo.lock build.rs LICENSE ./
COPY src src
COPY crates crates
COPY deploy/shardgate/crds deploy/shardgate/crds

FROM source AS plain
RUN cargo build --release --locked --features no-trace

FROM source AS release
COPY --from=golang:1.26-bookworm /usr/local/go /usr/local/go
COPY --from=mambaorg/micromamba:2 /bin/micromamba /usr/local/bin/
ENV PATH=/usr/local/go/bin:$PATH
RUN rustup component add llvm-tools
COPY bench bench
COPY scripts scripts
RUN scripts/release

FROM scratch AS archives
COPY --from=release /src/target/dist /

FROM --platform=$BUILDPLATFORM busybox:1 AS guided
ARG TARGETARCH
WORKDIR /src/target/release
RUN --mount=from=archives,target=/archives cpu=$(echo "$TARGETARCH" | sed 's/amd64/x86_64/; s/arm64/aarch64/') && \
    tar -xzf "/archives/shardgate-$cpu-unknown-linux-gnu.tar.gz" --strip-components 1

FROM ${BUILD} AS build

FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build --chown=0:0 /src/target/release/shardgate /usr/local/bin/shardgate
USER 65532:65532
EXPOSE 8443 9443
# Mount the config here, and a volume that this user can write at the config's state.dir.
ENTRYPOINT ["/usr/local/bin/shardgate"]
CMD ["serve", "--config", "/etc/shardgate/config.yaml"]
