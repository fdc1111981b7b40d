//! Configures the SDK clients: credentials, transport and retries.

use std::sync::Arc;

use async_trait::async_trait;
use azure_core::credentials::{AccessToken, Secret, TokenCredential, TokenRequestOptions};
use azure_core::error::{ErrorKind, ResultExt};
use azure_core::http::{ClientOptions, ExponentialRetryOptions, RetryOptions, Transport};
use azure_storage_blob::{BlobContainerClient, BlobContainerClientOptions};
use azure_storage_queue::clients::{QueueClient, QueueClientOptions};
use secrecy::ExposeSecret;
use tokio::sync::OnceCell;
use url::Url;

use super::shared_key::SharedKeyPolicy;
use crate::config::{Identity, Storage, StorageAuth};
use crate::storage::backend::Queue;

const CONTAINER_NAME: &str = "outlast";

pub struct Connection<'a> {
    storage: &'a Storage,
    options: ClientOptions,
    credential: Option<Arc<dyn TokenCredential>>,
}

impl Connection<'_> {
    pub fn new(storage: &Storage, transport: Transport) -> Connection<'_> {
        // The SDK's default policy retries one call for over a minute.
        let retry_options = RetryOptions::exponential(ExponentialRetryOptions {
            max_retries: 2,
            initial_delay: azure_core::time::Duration::milliseconds(100),
            max_delay: azure_core::time::Duration::seconds(1),
            max_total_elapsed: azure_core::time::Duration::seconds(5),
        });
        let mut options =
            ClientOptions { retry: retry_options, transport: Some(transport), ..Default::default() };
        let mut credential: Option<Arc<dyn TokenCredential>> = None;
        match &storage.auth {
            StorageAuth::SharedKey { account, key } => {
                let key = Secret::new(key.expose_secret().to_owned());
                options.per_try_policies.push(Arc::new(SharedKeyPolicy { account: account.clone(), key }));
            }
            StorageAuth::Identity(identity) => {
                credential =
                    Some(Arc::new(LazyCredential { identity: identity.clone(), inner: OnceCell::new() }));
            }
            StorageAuth::Sas(_) => {}
        }
        Connection { storage, options, credential }
    }

    pub fn create_container_client(&self) -> azure_core::Result<BlobContainerClient> {
        let options =
            BlobContainerClientOptions { client_options: self.options.clone(), ..Default::default() };
        let url = self.build_url(&self.storage.blob_endpoint, CONTAINER_NAME);
        BlobContainerClient::new(url, self.credential.clone(), Some(options))
    }

    pub fn create_queue_client(&self, queue: Queue) -> azure_core::Result<QueueClient> {
        let options = QueueClientOptions { client_options: self.options.clone(), ..Default::default() };
        let url = self.build_url(&self.storage.queue_endpoint, queue.get_name());
        QueueClient::new(url, self.credential.clone(), Some(options))
    }

    fn build_url(&self, endpoint: &Url, name: &str) -> Url {
        let mut url = endpoint.clone();
        // The SDK rejects a cannot-be-a-base URL with an error that includes the URL, so omit the SAS.
        if url.path_segments_mut().map(|mut path| _ = path.pop_if_empty().push(name)).is_ok()
            && let StorageAuth::Sas(sas) = &self.storage.auth
        {
            url.set_query(Some(sas.expose_secret()));
        }
        url
    }
}

/// An Entra credential built on first use, so that an identity error fails a call instead of startup.
#[derive(Debug)]
struct LazyCredential {
    identity: Identity,
    inner: OnceCell<Arc<dyn TokenCredential>>,
}

#[async_trait]
impl TokenCredential for LazyCredential {
    async fn get_token(
        &self,
        scopes: &[&str],
        options: Option<TokenRequestOptions<'_>>,
    ) -> azure_core::Result<AccessToken> {
        let token_future = async {
            let build_credential = || async { crate::config::create_credential(&self.identity) };
            self.inner.get_or_try_init(build_credential).await?.get_token(scopes, options).await
        };
        // An HTTP status from the token service must not be mistaken for a storage status.
        token_future.await.with_context(ErrorKind::Credential, "no Entra token for the storage account")
    }
}
