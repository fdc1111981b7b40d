//! Entra credentials, for storage and for deployments.

use std::sync::Arc;

use azure_core::credentials::TokenCredential;
use azure_core::http::ClientOptions;
use azure_identity::{
    DeveloperToolsCredential, ManagedIdentityCredential, ManagedIdentityCredentialOptions, UserAssignedId,
};

use super::Identity;
use crate::runtime::net;

/// Does no I/O: a token is fetched on first use.
pub fn create_credential(identity: &Identity) -> azure_core::Result<Arc<dyn TokenCredential>> {
    Ok(match identity {
        Identity::Managed { client_id } => {
            ManagedIdentityCredential::new(Some(ManagedIdentityCredentialOptions {
                user_assigned_id: client_id.clone().map(UserAssignedId::ClientId),
                client_options: ClientOptions {
                    transport: Some(net::create_unproxied_transport()?),
                    ..Default::default()
                },
            }))?
        }
        Identity::DeveloperTools => DeveloperToolsCredential::new(None)?,
    })
}
