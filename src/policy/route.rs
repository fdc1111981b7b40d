//! Maps models to the deployments that serve them.

use std::sync::Arc;

use sha2::{Digest, Sha256};

use crate::config::Deployment;
use crate::protocol::ApiKind;
use crate::runtime::compute_digest;

/// A deployment, with the deployment name to use in calls to the service.
#[derive(Debug)]
pub struct Route {
    /// The deployment's label, followed by `/name` if the request's `model` supplies the name.
    pub key: Arc<str>,
    pub api: ApiKind,
    /// Identifies the route's breaker, latency and capabilities: `key`, followed by `#api` unless that is the
    /// default. A deployment that rejects one API therefore stays available for the others.
    pub state_key: Arc<str>,
    /// Routes with the same pool share one quota.
    pub pool: Arc<str>,
    pub name: String,
    pub deployment: Arc<Deployment>,
    /// The route serves a model other than the requested one.
    pub is_fallback: bool,
}

impl Route {
    pub fn get_model(&self) -> &str {
        self.deployment.model.as_deref().unwrap_or(&self.name)
    }

    /// Identifies the model's output statistics.
    pub fn get_model_key(&self) -> String {
        self.get_model().to_ascii_lowercase()
    }

    /// A hash that changes when the label refers to another endpoint or deployment.
    pub fn get_address(&self) -> [u8; 8] {
        let url = self
            .deployment
            .endpoint
            .build_url(Some(&self.name), ApiKind::default().get_protocol().get_path());
        let digest = Sha256::digest(format!("{url} {}", self.name));
        std::array::from_fn(|index| digest[index])
    }

    /// Maps `affinity` to a number that is uniform in [0, 1), and independent of those of other routes.
    pub fn hash_affinity(&self, affinity: u64) -> f64 {
        let digest = compute_digest([&affinity.to_be_bytes()[..], self.key.as_bytes()]);
        (u128::from_be_bytes(digest.0) >> (u128::BITS - f64::MANTISSA_DIGITS)) as f64
            / (1_u64 << f64::MANTISSA_DIGITS) as f64
    }

    /// Whether `name` comes from the client's request and not from the settings.
    pub fn is_client_defined(&self) -> bool {
        self.deployment.name.is_none() && self.deployment.model.is_none()
    }
}

#[derive(Debug)]
pub struct RouteCatalog {
    deployments: Vec<Arc<Deployment>>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum UnknownModel {
    #[error("the request names no model: set \"model\"{}", format_model_hint(.0))]
    Missing(Vec<String>),
    #[error("no deployment serves the model {0:?}: set \"model\"{list}", list = format_model_hint(.1))]
    NotListed(String, Vec<String>),
    #[error("\"model\" is not a valid deployment name: use up to 128 letters, digits and - _ . : / @")]
    Malformed,
}

fn format_model_hint(models: &[String]) -> String {
    match models {
        [] => " to a deployment's name".to_owned(),
        models => format!(" to one of: {}", models.join(", ")),
    }
}

impl RouteCatalog {
    pub fn new(deployments: &[Deployment]) -> RouteCatalog {
        RouteCatalog { deployments: deployments.iter().cloned().map(Arc::new).collect() }
    }

    /// The configured model names, sorted and deduplicated.
    pub fn list_models(&self) -> Vec<String> {
        let mut models: Vec<_> =
            self.deployments.iter().filter_map(|deployment| deployment.model.clone()).collect();
        models.sort_by_key(|model| model.to_ascii_lowercase());
        models.dedup_by(|a, b| a.eq_ignore_ascii_case(b));
        models
    }

    /// Returns the requested model's name, in its configured spelling if it has one.
    pub fn resolve_model(&self, requested_model: Option<&str>) -> Result<String, UnknownModel> {
        let mut models = self.list_models();
        let accepts_any_model = self.deployments.iter().any(|deployment| deployment.model.is_none());
        let Some(requested_model) = requested_model.map(str::trim).filter(|name| !name.is_empty()) else {
            let has_one_model = models.len() == 1 && !accepts_any_model;
            return if has_one_model { Ok(models.remove(0)) } else { Err(UnknownModel::Missing(models)) };
        };
        if let Some(index) = models.iter().position(|model| model.eq_ignore_ascii_case(requested_model)) {
            return Ok(models.remove(index));
        }
        // The name is used in URLs and logs.
        let is_valid_name = requested_model.len() <= 128
            && requested_model.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:/@".contains(c))
            && requested_model.chars().any(|c| c.is_ascii_alphanumeric());
        match (is_valid_name, accepts_any_model) {
            (false, _) => Err(UnknownModel::Malformed),
            (true, false) => Err(UnknownModel::NotListed(requested_model.to_owned(), models)),
            (true, true) => Ok(requested_model.to_owned()),
        }
    }

    /// Every route for a resolved model, fallbacks included.
    pub fn list_routes(&self, model: &str, api: ApiKind) -> Vec<Arc<Route>> {
        let build_route = |deployment: &Arc<Deployment>| {
            let serves_model = deployment.model.as_ref().is_none_or(|name| name.eq_ignore_ascii_case(model));
            let is_fallback = deployment.fallback_for.iter().any(|name| name.eq_ignore_ascii_case(model));
            if !(serves_model || (is_fallback && api.get_protocol().allows_fallback_model())) {
                return None;
            }
            let configured_name = deployment.name.as_ref().or(deployment.model.as_ref());
            let qualify_label = |label: &str| -> Arc<str> {
                if configured_name.is_some() { label.into() } else { format!("{label}/{model}").into() }
            };
            let key = qualify_label(&deployment.label);
            let group = deployment.quota_group.as_ref().map(|group| qualify_label(&format!("group:{group}")));
            Some(Arc::new(Route {
                pool: group.unwrap_or_else(|| key.clone()),
                state_key: if api.is_default() { key.clone() } else { format!("{key}#{api}").into() },
                key,
                api,
                name: configured_name.map_or(model, String::as_str).to_owned(),
                deployment: deployment.clone(),
                is_fallback: !serves_model,
            }))
        };
        self.deployments.iter().filter_map(build_route).collect()
    }
}
