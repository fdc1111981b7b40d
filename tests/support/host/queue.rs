//! The emulator's queue client. It uses the Azure SDK directly, not the handler's storage code.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use azure_core::hmac::hmac_sha256;
use azure_core::http::headers::HeaderName;
use azure_core::http::{ClientOptions, StatusCode, Transport};
use azure_storage_queue::models::{
    QueueClientReceiveMessagesOptions, QueueClientUpdateMessageOptions, QueueMessage, ReceivedMessage,
};
use azure_storage_queue::{QueueClient, QueueClientOptions};
use url::Url;

use super::transport;

pub fn get_connection_field<'a>(connection_string: &'a str, name: &str) -> Result<&'a str> {
    let mut fields = connection_string.split(';').filter_map(|field| field.split_once('='));
    let field = fields.find(|(key, _)| key.trim().eq_ignore_ascii_case(name));
    field.map(|(_, value)| value.trim()).with_context(|| format!("the connection string has no field {name}"))
}

pub struct QueueAccount {
    /// Includes a SAS token, because the SDK cannot sign requests with an account key.
    endpoint: Url,
    transport: Transport,
}

impl QueueAccount {
    pub fn new(connection_string: &str) -> Result<QueueAccount> {
        let get_field = |name| get_connection_field(connection_string, name);
        let (permissions, expiry, version) = ("rwdlacup", "2200-01-01T00:00:00Z", "2019-12-12");
        let string_to_sign =
            format!("{}\n{permissions}\nq\nsco\n\n{expiry}\n\n\n{version}\n", get_field("AccountName")?);
        let signature = hmac_sha256(&string_to_sign, &get_field("AccountKey")?.to_owned().into())?;
        let query = [
            ("sv", version),
            ("ss", "q"),
            ("srt", "sco"),
            ("sp", permissions),
            ("se", expiry),
            ("sig", &signature),
        ];
        let client_builder = reqwest::Client::builder()
            .no_proxy()
            .tls_certs_only([])
            .pool_idle_timeout(transport::POOL_IDLE_TIMEOUT);
        Ok(QueueAccount {
            endpoint: Url::parse_with_params(get_field("QueueEndpoint")?, query)?,
            transport: Transport::new(Arc::new(client_builder.build()?)),
        })
    }

    pub fn get_queue(&self, name: &str) -> Result<RawQueue> {
        let mut url = self.endpoint.clone();
        url.set_path(&format!("{}/{name}", self.endpoint.path().trim_end_matches('/')));
        let client_options = ClientOptions { transport: Some(self.transport.clone()), ..Default::default() };
        let options = QueueClientOptions { client_options, ..Default::default() };
        Ok(RawQueue(QueueClient::new(url, None, Some(options))?))
    }
}

/// Sends and receives message text as stored, without base64 encoding or decoding.
pub struct RawQueue(QueueClient);

impl RawQueue {
    /// Creates the queue if it does not exist.
    pub async fn send(&self, text: &str) -> Result<()> {
        self.0.create(None).await?;
        self.0.send_message(QueueMessage { message_text: Some(text.to_owned()) }.try_into()?, None).await?;
        Ok(())
    }

    /// Includes invisible messages. Returns 0 if the queue does not exist.
    pub async fn get_depth(&self) -> Result<u64> {
        let Some(properties) = ignore_not_found(self.0.get_properties(None).await)? else { return Ok(0) };
        Ok(properties.headers().get_as(&HeaderName::from_static("x-ms-approximate-messages-count"))?)
    }

    pub(super) async fn has_visible_message(&self) -> Result<bool> {
        let Some(response) = ignore_not_found(self.0.peek_messages(None).await)? else { return Ok(false) };
        Ok(response.into_model()?.items.is_some_and(|items| !items.is_empty()))
    }

    /// Returns no messages if the queue does not exist, and does not create the queue.
    pub async fn receive(&self, limit: i32, visibility_timeout: Duration) -> Result<Vec<ReceivedMessage>> {
        let options = QueueClientReceiveMessagesOptions {
            number_of_messages: Some(limit),
            visibility_timeout: Some(visibility_timeout.as_secs().try_into()?),
            ..Default::default()
        };
        let Some(response) = ignore_not_found(self.0.receive_messages(Some(options)).await)? else {
            return Ok(Vec::new());
        };
        Ok(response.into_model()?.items.unwrap_or_default())
    }

    /// Makes `message` invisible for `timeout` from now, and updates its pop receipt.
    pub(super) async fn set_visibility_timeout(
        &self,
        message: &mut ReceivedMessage,
        timeout: Duration,
    ) -> Result<()> {
        let queue_message = QueueMessage { message_text: message.message_text.clone() };
        let options = QueueClientUpdateMessageOptions {
            queue_message: Some(queue_message.try_into()?),
            ..Default::default()
        };
        let (id, receipt) = get_id_and_receipt(message)?;
        let response =
            self.0.update_message(id, receipt, timeout.as_secs().try_into()?, Some(options)).await?;
        message.pop_receipt =
            response.headers().get_optional_string(&HeaderName::from_static("x-ms-popreceipt"));
        Ok(())
    }

    pub(super) async fn delete(&self, message: &ReceivedMessage) -> Result<()> {
        let (id, receipt) = get_id_and_receipt(message)?;
        ignore_not_found(self.0.delete_message(id, receipt, None).await).map(drop)
    }
}

fn get_id_and_receipt(message: &ReceivedMessage) -> Result<(&str, &str)> {
    let id_and_receipt = message.message_id.as_deref().zip(message.pop_receipt.as_deref());
    id_and_receipt.context("the message has no message_id or no pop_receipt")
}

fn ignore_not_found<T>(result: azure_core::Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.http_status() == Some(StatusCode::NotFound) => Ok(None),
        result => Ok(Some(result?)),
    }
}
