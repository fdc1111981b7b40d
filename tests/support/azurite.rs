//! Microsoft's storage emulator, with ephemeral ports and in-memory persistence.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use outlast::config::{Storage, StorageAuth};
use tempfile::TempDir;
use url::Url;

use super::npm::get_node_modules;
use super::serve::ChildGuard;

/// The emulator's well-known account, from its README.
pub const ACCOUNT_NAME: &str = "devstoreaccount1";
pub const ACCOUNT_KEY: &str =
    "Eby8vdM02xNOcqFlqUwJPLlmEtlCDXJ1OUzFT50uSRZ6IFsuFq2UVErCz4I6tq/K1SZFPTOtr/KBHBeksoGMGw==";

/// Exits the emulator when its stdin closes, so that a killed test leaves no orphan process.
const EXIT_WITH_PARENT_SCRIPT: &str =
    "data:text/javascript,process.stdin.on('end', () => process.exit()).resume().unref()";

pub struct Azurite {
    _process: ChildGuard,
    blob_endpoint: Url,
    queue_endpoint: Url,
    _directory: TempDir,
}

impl Azurite {
    /// Blocks until the emulator is listening.
    pub fn start() -> Azurite {
        let directory = TempDir::new().unwrap();
        let mut process = Command::new("node")
            .args(["--import", EXIT_WITH_PARENT_SCRIPT])
            .arg(get_node_modules().join("azurite/dist/src/azurite.js"))
            .args(["--blobHost", "127.0.0.1", "--queueHost", "127.0.0.1", "--tableHost", "127.0.0.1"])
            .args(["--blobPort", "0", "--queuePort", "0", "--tablePort", "0"])
            .args(["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"])
            .current_dir(directory.path())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .expect("the tests need Node.js 26 or later");
        let mut stdout_lines = BufReader::new(process.stdout.take().unwrap()).lines().map_while(Result::ok);
        let mut read_endpoint = |service: &str| {
            let log_prefix = format!("Azurite {service} service is successfully listening at ");
            let origin = stdout_lines.find_map(|line| line.strip_prefix(&log_prefix).map(str::to_owned));
            Url::parse(&format!("{}/{ACCOUNT_NAME}", origin.expect("Azurite exited during startup"))).unwrap()
        };
        let (blob_endpoint, queue_endpoint) = (read_endpoint("Blob"), read_endpoint("Queue"));
        std::thread::spawn(move || stdout_lines.for_each(drop));
        Azurite { _process: ChildGuard(process), blob_endpoint, queue_endpoint, _directory: directory }
    }

    /// Returns a value for `AzureWebJobsStorage`.
    pub fn get_connection_string(&self) -> String {
        format!(
            "DefaultEndpointsProtocol=http;AccountName={ACCOUNT_NAME};AccountKey={ACCOUNT_KEY};BlobEndpoint={};QueueEndpoint={};",
            self.blob_endpoint, self.queue_endpoint
        )
    }

    pub fn get_storage_settings(&self) -> Storage {
        Storage {
            blob_endpoint: self.blob_endpoint.clone(),
            queue_endpoint: self.queue_endpoint.clone(),
            auth: StorageAuth::SharedKey { account: ACCOUNT_NAME.into(), key: ACCOUNT_KEY.into() },
            base64_messages: true,
        }
    }
}
