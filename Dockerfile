# `--build-arg BUILD=guided` gives a binary that takes less CPU, and several times as long to build.
ARG BUILD=plain

FROM rust:1.95-bookworm AS source
WORKDIR /src
COPY Cargo.toml Cargo.lock ./
COPY src src
COPY crates crates
COPY deploy/shardgate/crds deploy/shardgate/crds

FROM source AS plain
RUN cargo build --release --locked --features no-trace

FROM source AS guided
COPY --from=golang:1.26-bookworm /usr/local/go /usr/local/go
ENV PATH=/usr/local/go/bin:$PATH
RUN rustup component add llvm-tools
COPY bench bench
COPY scripts scripts
RUN binary=$(scripts/release) && install -D "$binary" target/release/shardgate

FROM ${BUILD} AS build

FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /src/target/release/shardgate /usr/local/bin/shardgate
USER 65532:65532
EXPOSE 8443 9443
# Mount the config here, and a volume that this user can write at the config's state.dir.
ENTRYPOINT ["/usr/local/bin/shardgate"]
CMD ["serve", "--config", "/etc/shardgate/config.yaml"]
