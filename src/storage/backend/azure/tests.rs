//! Tests Entra authentication with a mock transport: the SDK sends tokens only over TLS, unlike Azurite.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use axum::extract::{Query, State};
use axum::routing::get;
use axum::{Json, Router};
use azure_core::http::headers::{AUTHORIZATION, Headers};
use azure_core::http::{AsyncRawResponse, HttpClient, Request, StatusCode, Transport};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::AzureStore;
use crate::config::{Identity, Storage, StorageAuth};
use crate::storage::backend::{Queue, Store};

const CHILD_PROCESS_VAR: &str = "STORE_TEST_HAS_IDENTITY";

/// A storage account without role assignments: every request returns 403.
#[derive(Debug, Default)]
struct MockAccount {
    authorizations: Mutex<Vec<String>>,
}

#[async_trait]
impl HttpClient for MockAccount {
    async fn execute_request(&self, request: &Request) -> azure_core::Result<AsyncRawResponse> {
        self.authorizations.lock().push(request.headers().get_str(&AUTHORIZATION)?.into());
        let mut headers = Headers::new();
        headers.insert("x-ms-error-code", "AuthorizationPermissionMismatch");
        Ok(AsyncRawResponse::from_bytes(StatusCode::Forbidden, headers, ""))
    }
}

type TokenRequests = Arc<Mutex<Vec<HashMap<String, String>>>>;

async fn issue_token(
    State(token_requests): State<TokenRequests>,
    Query(query): Query<HashMap<String, String>>,
) -> Json<Value> {
    token_requests.lock().push(query);
    Json(
        json!({"access_token": "t0ken", "token_type": "Bearer", "resource": "", "expires_on": "32503680000"}),
    )
}

/// The credential reads the environment, so the test reruns in a child process with the variables set.
#[tokio::test]
async fn managed_identity_fetches_one_token_and_reports_missing_roles() {
    if std::env::var_os(CHILD_PROCESS_VAR).is_some() {
        return call_storage_as_managed_identity().await;
    }
    let token_requests = TokenRequests::default();
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = format!("http://{}/token", listener.local_addr().unwrap());
    tokio::spawn(
        axum::serve(
            listener,
            Router::new().route("/token", get(issue_token)).with_state(token_requests.clone()),
        )
        .into_future(),
    );

    let child_output = tokio::process::Command::new(std::env::current_exe().unwrap())
        .arg("managed_identity_fetches_one_token_and_reports_missing_roles")
        .env_clear()
        .envs([(CHILD_PROCESS_VAR, "1"), ("IDENTITY_ENDPOINT", &endpoint), ("IDENTITY_HEADER", "header")])
        .output()
        .await
        .unwrap();

    assert!(child_output.status.success(), "{}", String::from_utf8_lossy(&child_output.stdout));
    let token_requests = token_requests.lock();
    assert_eq!(token_requests.len(), 1);
    assert_eq!(token_requests[0]["resource"], "https://storage.azure.com");
    assert_eq!(token_requests[0]["client_id"], "app");
}

async fn call_storage_as_managed_identity() {
    let storage = Storage {
        blob_endpoint: "https://blob.invalid".parse().unwrap(),
        queue_endpoint: "https://queue.invalid".parse().unwrap(),
        auth: StorageAuth::Identity(Identity::Managed { client_id: Some("app".into()) }),
        base64_messages: true,
    };
    let account = Arc::new(MockAccount::default());
    let store = AzureStore::from_transport(&storage, Transport::new(account.clone())).unwrap();

    let blob_error = store.get("job", None).await.unwrap_err().to_string();
    let queue_error = store.get_queue_depth(Queue::Bulk).await.unwrap_err().to_string();

    assert_eq!(*account.authorizations.lock(), ["Bearer t0ken"; 2]);
    for error in [blob_error, queue_error] {
        assert!(error.contains("403 AuthorizationPermissionMismatch"), "{error}");
        assert!(error.contains("Storage Queue Data Contributor"), "{error}");
    }
}
