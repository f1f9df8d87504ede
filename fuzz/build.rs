//! Tells the modules from `src/` to include their properties, also when this is only linted.

fn main() {
    println!("cargo::rustc-cfg=fuzz_crate");
}
