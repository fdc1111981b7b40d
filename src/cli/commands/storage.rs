//! Selects the store that a command opens.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};

use crate::config::Settings;
use crate::storage::{AzureStore, EmbeddedStore, Store};

pub const DEFAULT_DATA_DIRECTORY: &str = "outlast-data";

#[derive(clap::Args)]
pub struct StorageArgs {
    /// The data directory of `serve` [default: ./outlast-data if it exists, else AzureWebJobsStorage]
    #[arg(long)]
    data: Option<PathBuf>,
    /// Use the AzureWebJobsStorage account, even if ./outlast-data exists
    #[arg(long, conflicts_with = "data")]
    azure_storage: bool,
}

pub struct SelectedStore {
    /// Display name, which contains no credentials.
    pub name: String,
    pub store: anyhow::Result<Box<dyn Store>>,
}

impl StorageArgs {
    /// Returns `None` if neither the arguments nor `settings` select a store.
    pub fn open_store(&self, settings: &Settings) -> Option<SelectedStore> {
        let default_directory = Some(Path::new(DEFAULT_DATA_DIRECTORY))
            .filter(|directory| !self.azure_storage && directory.is_dir());
        if let Some(directory) = self.data.as_deref().or(default_directory) {
            let name = format!("the directory {}", directory.display());
            return Some(SelectedStore { name, store: open_embedded_store(directory) });
        }
        let account_url =
            settings.storage.as_ref().map(|storage| storage.blob_endpoint.origin().ascii_serialization());
        let name = account_url.or_else(|| self.azure_storage.then(|| "Azure Storage".to_owned()))?;
        Some(SelectedStore { name, store: open_azure_store(settings) })
    }
}

fn open_embedded_store(directory: &Path) -> anyhow::Result<Box<dyn Store>> {
    let directory_name = directory.display();
    ensure!(
        directory.is_dir(),
        "--data {directory_name} is not a directory: pass the data directory of `serve`"
    );
    Ok(Box::new(EmbeddedStore::open_shared(directory)?))
}

pub fn open_azure_store(settings: &Settings) -> anyhow::Result<Box<dyn Store>> {
    let storage =
        settings.storage.as_ref().context("--azure-storage requires a valid AzureWebJobsStorage")?;
    Ok(Box::new(AzureStore::new(storage)?))
}
