//! The gate's parsers without the rest of it, which would only make each build slow.

#[allow(dead_code, unused_imports, reason = "the targets use only the parsers")]
#[path = "../src/kubernetes/mod.rs"]
mod kubernetes;

macro_rules! export {
    ($($name:ident),*) => {$(
        pub fn $name(bytes: &[u8]) {
            kubernetes::properties::$name(bytes);
        }
    )*};
}

export!(request_target, token_claim, watch_frames, version_scanner, continue_token);
