//! Tells `src/api` to include its properties, also when this is only linted.

fn main() {
    println!("cargo::rustc-cfg=fuzz_crate");
}
