//! Tests of one model call, with mock responses on a paused clock and with loopback sockets.

mod assembly;
mod credentials;
mod errors;
mod harness;
mod output_limit;
mod reassembly;
mod requests;
mod sockets;
mod streams;
