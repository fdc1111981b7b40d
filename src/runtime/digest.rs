//! SHA-256 truncated to 128 bits. Identifies a request, a client or an input line without revealing it.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use sha2::{Digest as _, Sha256};

#[derive(Clone, Copy, PartialEq, Eq, Hash, derive_more::Display)]
#[display("{:032x}", u128::from_be_bytes(self.0))]
pub struct Digest(pub [u8; 16]);

pub fn compute_digest<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Digest {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update((part.len() as u64).to_le_bytes());
        hasher.update(part);
    }
    let hash = hasher.finalize();
    Digest(std::array::from_fn(|index| hash[index]))
}

impl Serialize for Digest {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Digest {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Digest, D::Error> {
        let number =
            u128::from_str_radix(&String::deserialize(deserializer)?, 16).map_err(de::Error::custom)?;
        Ok(Digest(number.to_be_bytes()))
    }
}
