#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| wire::framing::properties::http2_frames(bytes));
