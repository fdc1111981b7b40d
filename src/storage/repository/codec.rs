//! Serialization of stored values. Distinguishes a corrupt value from one of a later format.

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::job::LATEST_RECORD_FORMAT;
use crate::storage::StoreError;

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    /// Transient. Includes a value of a later format, which an upgraded instance can read.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// Permanent.
    #[error("the stored value is corrupt")]
    Corrupt,
}

impl ReadError {
    /// Treats a corrupt value as missing.
    pub fn ignore_corrupt<T>(result: Result<Option<T>, ReadError>) -> Result<Option<T>, StoreError> {
        result.or_else(|error| match error {
            ReadError::Store(error) => Err(error),
            ReadError::Corrupt => Ok(None),
        })
    }
}

pub fn encode_json(value: &impl Serialize) -> Bytes {
    serde_json::to_vec(value).expect("stored types have only string and integer keys").into()
}

/// Parses the blob `key`. Neither the error nor the log quotes `body`.
pub(super) fn decode_json<T: DeserializeOwned>(
    key: &str,
    body: &[u8],
    get_format: fn(&T) -> u32,
) -> Result<T, ReadError> {
    #[derive(Deserialize)]
    struct Header {
        format: u32,
    }
    let value = serde_json::from_slice(body).ok().filter(|value| get_format(value) <= LATEST_RECORD_FORMAT);
    value.ok_or_else(|| match serde_json::from_slice(body) {
        Ok(Header { format }) if format > LATEST_RECORD_FORMAT => {
            ReadError::Store(StoreError::Unavailable(format!(
                "{key} is stored in format {format}, and this version reads up to {LATEST_RECORD_FORMAT}: \
                 upgrade outlast"
            )))
        }
        _ => {
            tracing::error!(key, "corrupt blob");
            ReadError::Corrupt
        }
    })
}
