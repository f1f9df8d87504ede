# The front-proxy sends each cluster to its shard's base URL, which is that shard's gate, with these certificates.
- path: /clusters/
  backend: https://127.0.0.1:8444
  backend_server_ca: certs/ca.crt
  proxy_client_cert: certs/front-proxy.crt
  proxy_client_key: certs/front-proxy.key
