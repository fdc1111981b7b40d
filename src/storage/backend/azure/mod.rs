//! Azure Storage backend. Each call makes one request, unless it must create a container, queue or log.

mod connection;
mod error;
mod shared_key;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::convert::Infallible;
use std::num::NonZero;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use async_trait::async_trait;
use azure_core::error::ErrorKind;
use azure_core::http::{Etag, StatusCode, Transport};
use azure_storage_blob::BlobContainerClient;
use azure_storage_blob::models::{
    AppendBlobClientAppendBlockOptions, AppendBlobClientCreateOptions, BlobClientDownloadOptions,
    BlobClientDownloadResult, BlobClientGetPropertiesResultHeaders, BlobClientUploadOptions,
    BlobContainerClientListBlobsOptions, BlobItem, HttpRange, ListBlobsIncludeItem,
};
use azure_storage_queue::clients::QueueClient;
use azure_storage_queue::models::{
    QueueClientGetPropertiesResultHeaders, QueueClientReceiveMessagesOptions, QueueClientSendMessageOptions,
    QueueMessage, ReceivedMessage,
};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use enum_map::EnumMap;
use futures::TryStreamExt;
use tokio::sync::{Semaphore, SemaphorePermit};

use self::connection::Connection;
use self::error::{
    BLOB_NOT_FOUND_CODES, CONTAINER_NOT_FOUND_CODES, QUEUE_NOT_FOUND_CODES, classify_write_error,
    has_error_code, ignore_error_codes,
};
use super::{
    Entry, MAX_BATCH_SIZE, MAX_MESSAGE_DELAY, Message, OverBudget, Page, Precondition, Queue, ReadPermit,
    ReadResult, Store, StoreError, Version, check_metadata_size, clamp_page_size,
};
use crate::config::Storage;
use crate::runtime::Time;

/// The Consumption plan allows 600 connections, and model calls need most of them.
pub const MAX_STORAGE_CONNECTIONS: usize = 64;
const BASE_REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// The transfer rate used to extend `BASE_REQUEST_TIMEOUT` for a body.
const MIN_BYTES_PER_SECOND: u64 = 512 * 1024;
/// An upper estimate of the size of one listing entry.
const LIST_ENTRY_BYTES: usize = 2048;
/// Larger than any stored blob, so that the SDK never splits a transfer.
const PARTITION_SIZE: NonZero<usize> = NonZero::new(1 << 30).unwrap();
const METADATA_KEY: &str = "label";

type SdkResult<T> = azure_core::Result<T>;

pub struct AzureStore {
    container: BlobContainerClient,
    queues: EnumMap<Queue, QueueClient>,
    base64_messages: bool,
    connection_permits: Semaphore,
}

impl AzureStore {
    /// Performs no I/O.
    pub fn new(storage: &Storage) -> anyhow::Result<AzureStore> {
        Self::from_transport(storage, crate::runtime::net::create_azure_transport())
            .context("AzureWebJobsStorage cannot be used")
    }

    fn from_transport(storage: &Storage, transport: Transport) -> SdkResult<AzureStore> {
        let connection = Connection::new(storage, transport);
        Ok(AzureStore {
            container: connection.create_container_client()?,
            queues: EnumMap::try_from_fn(|queue| connection.create_queue_client(queue))?,
            base64_messages: storage.base64_messages,
            connection_permits: Semaphore::new(MAX_STORAGE_CONNECTIONS),
        })
    }

    /// Acquires a connection permit and runs `requests`, both within the timeout for `body_bytes`.
    async fn run_requests<T>(
        &self,
        body_bytes: usize,
        requests: impl Future<Output = SdkResult<T>>,
    ) -> SdkResult<T> {
        enforce_timeout(body_bytes as u64, async {
            let _permit = self.connection_permits.acquire().await;
            requests.await
        })
        .await
    }

    /// Returns after the response headers, with a connection permit to hold while reading the body.
    async fn start_download(
        &self,
        key: &str,
        options: BlobClientDownloadOptions<'_>,
    ) -> SdkResult<(Option<SemaphorePermit<'_>>, BlobClientDownloadResult)> {
        let options = BlobClientDownloadOptions { partition_size: Some(PARTITION_SIZE), ..options };
        enforce_timeout(0, async {
            let permit = self.connection_permits.acquire().await.ok();
            Ok((permit, self.container.blob_client(key).download(Some(options)).await?))
        })
        .await
    }

    /// Unlike [`AzureStore::run_requests`], derives the body's timeout from `Content-Length`.
    async fn download(&self, key: &str, options: BlobClientDownloadOptions<'_>) -> SdkResult<Bytes> {
        let (_permit, response) = self.start_download(key, options).await?;
        enforce_timeout(response.properties.content_length.unwrap_or(0), response.body.collect()).await
    }

    async fn get_blob<E>(
        &self,
        key: &str,
        cached_version: Option<&Version>,
        check_size: impl FnOnce(usize) -> Result<(), E>,
    ) -> Result<Result<ReadResult, E>, StoreError> {
        let if_none_match = cached_version.map(|version| version.0.as_str().into());
        let options = BlobClientDownloadOptions { if_none_match, ..Default::default() };
        let (_permit, response) = match self.start_download(key, options).await {
            Ok(download) => download,
            Err(error) if error.http_status() == Some(StatusCode::NotModified) => {
                return Ok(Ok(ReadResult::Unchanged));
            }
            Err(error) if has_error_code(&error, BLOB_NOT_FOUND_CODES) => return Ok(Ok(ReadResult::Missing)),
            Err(error) => return Err(error.into()),
        };
        let content_length = response.properties.content_length.unwrap_or(0);
        if let Err(error) = check_size(content_length as usize) {
            return Ok(Err(error));
        }
        let body = enforce_timeout(content_length, response.body.collect()).await?;
        Ok(Ok(ReadResult::Found(body, parse_version(response.properties.etag)?)))
    }

    /// Runs `write`. If the container is missing, creates it and retries once.
    async fn write_with_container<T, F: Future<Output = SdkResult<T>>>(
        &self,
        write: impl Fn() -> F,
    ) -> SdkResult<T> {
        if let Some(output) = ignore_error_codes(write().await, CONTAINER_NOT_FOUND_CODES)? {
            return Ok(output);
        }
        ignore_error_codes(self.container.create(None).await, &["ContainerAlreadyExists"])?;
        write().await
    }

    fn decode_message(&self, raw_message: ReceivedMessage) -> Option<Message> {
        let text = raw_message.message_text.unwrap_or_default();
        let text = if self.base64_messages { decode_base64(&text).unwrap_or(text) } else { text };
        Some(Message { text, id: raw_message.message_id?, receipt: raw_message.pop_receipt? })
    }
}

async fn enforce_timeout<T>(body_bytes: u64, future: impl Future<Output = SdkResult<T>>) -> SdkResult<T> {
    let timeout = BASE_REQUEST_TIMEOUT + Duration::from_secs(body_bytes / MIN_BYTES_PER_SECOND);
    tokio::time::timeout(timeout, future).await.unwrap_or_else(|_| {
        let message = format!("Azure Storage request timed out after {timeout:?}");
        Err(azure_core::Error::with_message(ErrorKind::Io, message))
    })
}

fn decode_base64(base64: &str) -> Option<String> {
    String::from_utf8(BASE64_STANDARD.decode(base64).ok()?).ok()
}

fn parse_version(etag: Option<Etag>) -> Result<Version, StoreError> {
    let etag = etag.ok_or_else(|| StoreError::Unavailable("Azure Storage response has no ETag".into()))?;
    Ok(Version(etag.to_string()))
}

fn parse_entry(item: BlobItem) -> Option<Entry> {
    let list_metadata = item.metadata.and_then(|metadata| decode_base64(metadata.values?.get(METADATA_KEY)?));
    Some(Entry { key: item.name?, metadata: list_metadata.unwrap_or_default() })
}

/// Rounds up, so that a message never becomes visible early.
fn ceil_seconds(delay: Duration) -> i32 {
    delay.min(MAX_MESSAGE_DELAY).as_secs_f64().ceil() as i32
}

#[async_trait]
impl Store for AzureStore {
    async fn get(&self, key: &str, cached_version: Option<&Version>) -> Result<ReadResult, StoreError> {
        let Ok(read_result) = self.get_blob(key, cached_version, |_| Ok::<_, Infallible>(())).await?;
        Ok(read_result)
    }

    async fn get_within_budget(
        &self,
        key: &str,
        cached_version: Option<&Version>,
        permit: &ReadPermit,
    ) -> Result<Result<ReadResult, OverBudget>, StoreError> {
        let reserve = |blob_bytes| permit.try_reserve(blob_bytes).ok_or(OverBudget { blob_bytes });
        self.get_blob(key, cached_version, reserve).await
    }

    async fn put(
        &self,
        key: &str,
        body: Bytes,
        list_metadata: &str,
        precondition: Precondition<'_>,
    ) -> Result<Version, StoreError> {
        check_metadata_size(list_metadata)?;
        // Metadata is sent in a header, so it must be ASCII.
        let metadata = (!list_metadata.is_empty())
            .then(|| HashMap::from([(METADATA_KEY.into(), BASE64_STANDARD.encode(list_metadata))]));
        let options = BlobClientUploadOptions {
            metadata,
            partition_size: PARTITION_SIZE.try_into().ok(),
            ..Default::default()
        };
        let options = match precondition {
            Precondition::Unconditional => options,
            Precondition::Absent => options.if_not_exists(),
            Precondition::Version(version) => {
                BlobClientUploadOptions { if_match: Some(version.0.as_str().into()), ..options }
            }
        };
        let blob_client = self.container.blob_client(key);
        let upload =
            self.write_with_container(|| blob_client.upload(body.clone().into(), Some(options.clone())));
        parse_version(self.run_requests(body.len(), upload).await.map_err(classify_write_error)?.etag)
    }

    async fn delete(&self, key: &str) -> Result<(), StoreError> {
        let response = self.run_requests(0, self.container.blob_client(key).delete(None)).await;
        ignore_error_codes(response, BLOB_NOT_FOUND_CODES)?;
        Ok(())
    }

    async fn list(&self, prefix: &str, cursor: Option<&str>, limit: usize) -> Result<Page, StoreError> {
        let limit = clamp_page_size(limit);
        let options = BlobContainerClientListBlobsOptions {
            prefix: (!prefix.is_empty()).then(|| prefix.into()),
            marker: cursor.map(Into::into),
            maxresults: limit.try_into().ok(),
            include: Some(vec![ListBlobsIncludeItem::Metadata]),
            ..Default::default()
        };
        let mut pages = self.container.list_blobs(Some(options))?.into_pages();
        let response = self.run_requests(limit * LIST_ENTRY_BYTES, pages.try_next()).await;
        let response = ignore_error_codes(response, CONTAINER_NOT_FOUND_CODES)?.flatten();
        let Some(response) = response else { return Ok(Page::default()) };
        let page = response.into_model()?;
        Ok(Page {
            entries: page.blob_items.into_iter().filter_map(parse_entry).collect(),
            next_cursor: page.next_marker.filter(|marker| !marker.is_empty()),
        })
    }

    async fn append_log(&self, key: &str, offset: u64, body: Bytes) -> Result<(), StoreError> {
        let position = i64::try_from(offset).map_err(|_| StoreError::Conflict)?;
        let blob_client = self.container.blob_client(key);
        let log_client = blob_client.append_blob_client();
        let append_future = self.run_requests(body.len(), async {
            if offset == 0 {
                let create =
                    || log_client.create(Some(AppendBlobClientCreateOptions::default().if_not_exists()));
                let response = self.write_with_container(create).await;
                ignore_error_codes(response, &["BlobAlreadyExists", "ConditionNotMet"])?;
            }
            // The service rejects an empty block.
            if body.is_empty() {
                return Ok(blob_client.get_properties(None).await?.content_length()? == Some(offset));
            }
            let options =
                AppendBlobClientAppendBlockOptions { append_position: Some(position), ..Default::default() };
            log_client.append_block(body.clone().into(), body.len() as u64, Some(options)).await.map(|_| true)
        });
        append_future.await.map_err(classify_write_error)?.then_some(()).ok_or(StoreError::Conflict)
    }

    async fn read_log(&self, key: &str, offset: u64, max_bytes: u32) -> Result<Bytes, StoreError> {
        // `offset` can come from a client. A value beyond any log's size could overflow the range header.
        let Ok(offset) = u32::try_from(offset) else { return Ok(Bytes::new()) };
        let range = Some(HttpRange::new(offset.into(), max_bytes.into()));
        let response = self.download(key, BlobClientDownloadOptions { range, ..Default::default() }).await;
        match ignore_error_codes(response, BLOB_NOT_FOUND_CODES) {
            Err(error) if error.http_status() == Some(StatusCode::RequestedRangeNotSatisfiable) => {
                Ok(Bytes::new())
            }
            response => Ok(response?.unwrap_or_default()),
        }
    }

    async fn send_message(&self, queue: Queue, text: &str, delay: Duration) -> Result<(), StoreError> {
        let queue_client = &self.queues[queue];
        let text = if self.base64_messages { BASE64_STANDARD.encode(text) } else { text.into() };
        let send = || async {
            let options = QueueClientSendMessageOptions {
                message_time_to_live: Some(-1),
                visibility_timeout: Some(ceil_seconds(delay)),
                ..Default::default()
            };
            let message = QueueMessage { message_text: Some(text.clone()) };
            queue_client.send_message(message.try_into()?, Some(options)).await
        };
        let send_future = self.run_requests(0, async {
            if ignore_error_codes(send().await, QUEUE_NOT_FOUND_CODES)?.is_none() {
                ignore_error_codes(queue_client.create(None).await, &["QueueAlreadyExists"])?;
                send().await?;
            }
            Ok(())
        });
        Ok(send_future.await?)
    }

    async fn receive_messages(
        &self,
        queue: Queue,
        limit: usize,
        visibility_timeout: Duration,
    ) -> Result<Vec<Message>, StoreError> {
        if limit == 0 {
            return Ok(Vec::new());
        }
        let options = QueueClientReceiveMessagesOptions {
            number_of_messages: limit.min(MAX_BATCH_SIZE).try_into().ok(),
            visibility_timeout: Some(ceil_seconds(visibility_timeout).max(1)),
            ..Default::default()
        };
        let response = self.run_requests(0, self.queues[queue].receive_messages(Some(options))).await;
        let Some(response) = ignore_error_codes(response, QUEUE_NOT_FOUND_CODES)? else {
            return Ok(Vec::new());
        };
        let items = response.into_model()?.items.unwrap_or_default();
        Ok(items.into_iter().filter_map(|item| self.decode_message(item)).collect())
    }

    async fn acknowledge_message(&self, queue: Queue, message: &Message) -> Result<(), StoreError> {
        let Message { id, receipt, .. } = message;
        let response = self.run_requests(0, self.queues[queue].delete_message(id, receipt, None)).await;
        ignore_error_codes(response, &["MessageNotFound", "PopReceiptMismatch", "QueueNotFound"])?;
        Ok(())
    }

    async fn peek_sent_at(&self, queue: Queue) -> Result<Option<Time>, StoreError> {
        let response = self.run_requests(0, self.queues[queue].peek_messages(None)).await;
        let Some(response) = ignore_error_codes(response, QUEUE_NOT_FOUND_CODES)? else { return Ok(None) };
        let sent_at =
            response.into_model()?.items.into_iter().flatten().find_map(|message| message.insertion_time);
        Ok(sent_at.map(|time| SystemTime::from(time).into()))
    }

    async fn get_queue_depth(&self, queue: Queue) -> Result<u64, StoreError> {
        let response = self.run_requests(0, self.queues[queue].get_properties(None)).await;
        let Some(response) = ignore_error_codes(response, QUEUE_NOT_FOUND_CODES)? else { return Ok(0) };
        Ok(response.approximate_messages_count()?.map_or(0, i64::unsigned_abs))
    }
}
