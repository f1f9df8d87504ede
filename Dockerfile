FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY Cargo.toml Cargo.lock ./
COPY src src
COPY deploy/shardgate/crds deploy/shardgate/crds
RUN cargo build --release --locked --features no-trace

FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /src/target/release/shardgate /usr/local/bin/shardgate
USER 65532:65532
EXPOSE 8443 9443
# Mount the config here, and a volume that this user can write at the config's state.dir.
ENTRYPOINT ["/usr/local/bin/shardgate"]
CMD ["serve", "--config", "/etc/shardgate/config.yaml"]
