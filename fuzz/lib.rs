//! The gate's parsers without the rest of it, which would only make each build slow.

#[allow(dead_code, unused_imports, reason = "the targets use only the parsers")]
#[path = "../src/kubernetes/mod.rs"]
mod kubernetes;

#[allow(dead_code, reason = "the targets do not use all that the server does")]
#[path = "../src/server/wire/mod.rs"]
mod wire;

macro_rules! export {
    ($module:ident: $($name:ident),*) => {$(
        pub fn $name(bytes: &[u8]) {
            $module::properties::$name(bytes);
        }
    )*};
}

export!(kubernetes: request_target, token_claim, watch_frames, version_scanner, continue_token);
export!(wire: http1_requests, http2_frames);
