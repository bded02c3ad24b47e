//! `leakline.toml`, suppressions and files of hosts.

#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| leakline::fuzzing::settings(text));
