//! Shared benchmark helpers: the test support modules and the peers. Each benchmark uses a subset.
#![allow(dead_code)]

pub mod peers;
#[path = "../../tests/support/mod.rs"]
mod with_tests;

pub use self::with_tests::*;
