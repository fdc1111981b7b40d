//! Validates the function app's files against a hosting plan, and writes them to a directory or a zip.

mod app;
mod app_directory;
mod archive;
mod binary;
mod plan;
mod platform;
mod rules;
mod validation;

pub use app::{AppFile, FunctionApp, HANDLER_FILE_NAME};
pub use app_directory::write_app_directory;
pub use archive::build_zip;
pub use binary::{Binary, VERSION_MARKER};
pub use plan::Plan;
pub use validation::ValidationReport;
