//! The running app: its HTTP API, its triggers, and the Functions host protocol.

mod api;
mod app;
pub mod host;
pub mod listener;
pub mod reporting;
mod triggers;

pub use self::api::{Access, Api, ApiError, DashboardPage};
pub use self::app::{App, AppDependencies};
pub use self::triggers::start_triggers;
