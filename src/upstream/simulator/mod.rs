//! An Azure OpenAI simulator for `demo`, `drill`, tests and benchmarks.
//!
//! It uses only tokio's clock, so runs on a paused runtime are fast and deterministic.

mod completion;
mod embeddings;
mod fault_injection;
mod mock_response;
mod profile;
mod prompt_cache;
mod rate_limit;
mod record;
mod region;
mod request;
mod response_spec;
mod responses;
mod routes;
#[cfg(test)]
mod tests;

use async_trait::async_trait;
use http_body_util::BodyExt;

pub use embeddings::{EmbeddingsRequest, compute_embedding};
pub use fault_injection::InjectedFault;
pub use mock_response::{BodyEnd, MockResponse};
pub use profile::{Condition, FirstToken, Limiter, Profile, Quota, RateHeaders, ResponseLength, RetryHint};
pub use record::{CallRecord, Stats};
pub use region::Region;
pub use request::ReceivedRequest;
pub use response_spec::{Marker, generate_text};
pub use responses::{ResponsesProfile, ResponsesRequest, StreamFailure};
pub use routes::RegionServer;

use crate::runtime::{CONNECT_ERROR_PREFIX, Transport};

/// An in-memory transport that selects a region by the URL's host. See [`Region::get_endpoint`].
#[derive(Clone)]
pub struct Simulator {
    regions: Vec<Region>,
}

impl Simulator {
    pub fn new(regions: impl IntoIterator<Item = Region>) -> Simulator {
        Simulator { regions: regions.into_iter().collect() }
    }

    pub fn list_regions(&self) -> &[Region] {
        &self.regions
    }

    pub fn find_region(&self, name: &str) -> Option<&Region> {
        self.regions.iter().find(|region| region.get_name().eq_ignore_ascii_case(name))
    }
}

#[async_trait]
impl Transport for Simulator {
    async fn send(&self, request: reqwest::Request) -> Result<reqwest::Response, String> {
        let host = request.url().host_str().unwrap_or_default();
        let region = host
            .strip_suffix(region::DOMAIN)
            .and_then(|name| self.find_region(name))
            .ok_or_else(|| format!("{CONNECT_ERROR_PREFIX}no simulated region matches host {host}"))?;
        let request = http::Request::<reqwest::Body>::try_from(request).map_err(|error| error.to_string())?;
        let (request_parts, body) = request.into_parts();
        let body = body.collect().await.map_err(|error| error.to_string())?.to_bytes();
        Ok(region.serve(request_parts, body).await.map(reqwest::Body::wrap_stream).into())
    }
}
