use axum::body::to_bytes;
use axum::extract::Request;
use axum::http::StatusCode;
use azure_core::hmac::hmac_sha256;
use outlast::config::{Storage, StorageAuth};
use outlast::storage::{AzureStore, StoreError};
use url::Url;

use crate::conformance::{
    self, HOUR, JOB_QUEUE, NO_DELAY, SECOND, TEST_TIMEOUT, read_blob, receive_message_texts, suite,
    write_blob,
};
use crate::support::azurite::{ACCOUNT_KEY, ACCOUNT_NAME, Azurite};
use crate::support::prelude::*;

fn create_store() -> (AzureStore, Azurite) {
    let azurite = Azurite::start();
    (AzureStore::new(&azurite.get_storage_settings()).unwrap(), azurite)
}

suite!(
    #[tokio::test]
    create_store()
);

async fn start_mock_account(router: Router) -> Url {
    format!("{}/{ACCOUNT_NAME}", start_mock_server(router).await).parse().unwrap()
}

/// Creates a store for a mock server, with a SAS that must never appear in an error.
fn create_sas_store(url: Url) -> AzureStore {
    let auth = StorageAuth::Sas("sv=2020-12-06&sig=s3cret".into());
    AzureStore::new(&Storage { blob_endpoint: url.clone(), queue_endpoint: url, auth, base64_messages: true })
        .unwrap()
}

#[track_caller]
fn assert_unavailable<T: std::fmt::Debug>(result: Result<T, StoreError>, expected_cause: &str) {
    let is_expected_message = |text: &str| text.contains(expected_cause) && !text.contains("s3cret");
    assert!(matches!(&result, Err(StoreError::Unavailable(text)) if is_expected_message(text)), "{result:?}");
}

async fn start_counting_proxy(target_url: &Url, request_count: &Arc<AtomicUsize>) -> Url {
    let (target_url, request_count) = (target_url.clone(), request_count.clone());
    // Azurite may close an idle connection just as the client reuses it, and the retry would be counted.
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).pool_max_idle_per_host(0);
    let client = client.build().unwrap();
    start_mock_account(Router::new().fallback(async move |request: Request| {
        request_count.fetch_add(1, Ordering::SeqCst);
        let (request_parts, body) = request.into_parts();
        let upstream_request =
            client.request(request_parts.method, target_url.join(&request_parts.uri.to_string()).unwrap());
        let body = to_bytes(body, usize::MAX).await.unwrap();
        let response = upstream_request.headers(request_parts.headers).body(body).send().await;
        http::Response::from(response.unwrap()).map(Body::new)
    }))
    .await
}

#[tokio::test]
async fn each_call_makes_one_request() {
    let azurite = Azurite::start();
    let (mut storage_settings, request_count) = (azurite.get_storage_settings(), Arc::default());
    storage_settings.blob_endpoint =
        start_counting_proxy(&storage_settings.blob_endpoint, &request_count).await;
    storage_settings.queue_endpoint =
        start_counting_proxy(&storage_settings.queue_endpoint, &request_count).await;
    let store = AzureStore::new(&storage_settings).unwrap();
    // Concurrent calls race to create the container and the queue.
    join_all((0..8).map(|_| write_blob(&store, "first", "x"))).await;
    join_all((0..8).map(|_| async { store.send_message(JOB_QUEUE, "job", NO_DELAY).await.unwrap() })).await;
    store.append_log("log", 0, "a".into()).await.unwrap();
    request_count.store(0, Ordering::SeqCst);

    let version = write_blob(&store, "job", vec![0; 6 << 20]).await;
    read_blob(&store, "job").await.unwrap();
    store.get("job", Some(&version)).await.unwrap();
    store.put("job", "x".into(), "", Precondition::Absent).await.unwrap_err();
    store.list("", None, 1).await.unwrap();
    store.delete("job").await.unwrap();
    store.append_log("log", 1, "b".into()).await.unwrap();
    store.read_log("log", 2, u32::MAX).await.unwrap();
    store.send_message(JOB_QUEUE, "job", NO_DELAY).await.unwrap();
    store.peek_sent_at(JOB_QUEUE).await.unwrap();
    store.get_queue_depth(JOB_QUEUE).await.unwrap();
    let messages = store.receive_messages(JOB_QUEUE, 1, HOUR).await.unwrap();
    store.acknowledge_message(JOB_QUEUE, &messages[0]).await.unwrap();

    assert_eq!(request_count.load(Ordering::SeqCst), 13);
}

#[tokio::test]
async fn messages_are_encoded_as_the_host_expects() {
    let (base64_store, azurite) = create_store();
    let plain_store =
        AzureStore::new(&Storage { base64_messages: false, ..azurite.get_storage_settings() }).unwrap();

    base64_store.send_message(JOB_QUEUE, "job", NO_DELAY).await.unwrap();
    assert_eq!(receive_message_texts(&plain_store, JOB_QUEUE).await, ["am9i"]);
    plain_store.send_message(JOB_QUEUE, "not <base64>", NO_DELAY).await.unwrap();
    assert_eq!(receive_message_texts(&base64_store, JOB_QUEUE).await, ["not <base64>"]);
}

#[tokio::test]
async fn sas_authenticates_and_wrong_key_is_reported() {
    let azurite = Azurite::start();
    let create_with_auth =
        |auth| AzureStore::new(&Storage { auth, ..azurite.get_storage_settings() }).unwrap();
    let string_to_sign =
        format!("{ACCOUNT_NAME}\nrwdlacup\nbq\nsco\n\n2999-01-01T00:00:00Z\n\n\n2020-12-06\n\n");
    let sas = url::form_urlencoded::Serializer::new(String::new())
        .extend_pairs([("sv", "2020-12-06"), ("ss", "bq"), ("srt", "sco"), ("sp", "rwdlacup")])
        .append_pair("se", "2999-01-01T00:00:00Z")
        .append_pair("sig", &hmac_sha256(&string_to_sign, &ACCOUNT_KEY.into()).unwrap())
        .finish();

    let store = create_with_auth(StorageAuth::Sas(sas.into()));
    conformance::put_enforces_precondition(&store).await;
    conformance::append_requires_offset_equal_to_log_length(&store).await;
    conformance::message_persists_until_acknowledged(&store).await;

    let store =
        create_with_auth(StorageAuth::SharedKey { account: ACCOUNT_NAME.into(), key: "s3cretAA".into() });
    assert_unavailable(store.get("job", None).await, "403");
    assert_unavailable(store.send_message(JOB_QUEUE, "job", NO_DELAY).await, "AzureWebJobsStorage");
}

#[tokio::test]
async fn not_found_without_error_code_is_unavailable() {
    let store = create_sas_store(start_mock_account(Router::new()).await);
    assert_unavailable(store.get("job", None).await, "404");
    assert_unavailable(store.delete("job").await, "404");
    assert_unavailable(store.receive_messages(JOB_QUEUE, 1, HOUR).await, "404");
}

#[tokio::test]
async fn call_is_attempted_three_times_on_server_busy() {
    let request_count = Arc::new(AtomicUsize::new(0));
    let request_counter = request_count.clone();
    let busy_handler = async move |request: Request| {
        request_counter.fetch_add(1, Ordering::SeqCst);
        (StatusCode::SERVICE_UNAVAILABLE, [("x-ms-error-code", "ServerBusy")], request.uri().to_string())
    };
    let store = create_sas_store(start_mock_account(Router::new().fallback(busy_handler)).await);

    assert_unavailable(store.get("job", None).await, "503 ServerBusy");
    assert_eq!(request_count.load(Ordering::SeqCst), 3);
}

#[tokio::test]
async fn connection_refused_error_omits_sas() {
    let bound_socket = tokio::net::TcpSocket::new_v4().unwrap();
    bound_socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let store = create_sas_store(format!("http://{}", bound_socket.local_addr().unwrap()).parse().unwrap());
    assert_unavailable(store.get("job", None).await, "refused");
}

#[tokio::test]
async fn unresponsive_account_receives_64_requests_and_all_calls_time_out() {
    let request_count = Arc::new(AtomicUsize::new(0));
    let request_counter = request_count.clone();
    let hanging_handler = async move || {
        request_counter.fetch_add(1, Ordering::SeqCst);
        std::future::pending::<()>().await;
    };
    let store = create_sas_store(start_mock_account(Router::new().fallback(hanging_handler)).await);
    let calls = (0..120).map(async |index| match index % 5 {
        0 => store.get("job", None).await.map(drop),
        1 => store.put("job", "x".into(), "", Precondition::Absent).await.map(drop),
        2 => store.list("", None, 10).await.map(drop),
        3 => store.append_log("log", 0, "x".into()).await,
        _ => store.send_message(JOB_QUEUE, "job", NO_DELAY).await,
    });
    let pause_clock = async {
        while request_count.load(Ordering::SeqCst) < 64 {
            sleep(Duration::from_millis(10)).await;
        }
        sleep(Duration::from_millis(200)).await;
        assert_eq!(request_count.load(Ordering::SeqCst), 64);
        tokio::time::pause();
        Instant::now()
    };

    let joined_futures = timeout(TEST_TIMEOUT, async { tokio::join!(join_all(calls), pause_clock) });
    let (results, paused_at) = joined_futures.await.unwrap();

    assert!(paused_at.elapsed() < 11 * SECOND);
    results.into_iter().for_each(|result| assert_unavailable(result, "request timed out after 10s"));
}

#[tokio::test]
async fn stalled_response_body_times_out() {
    let stalling_handler = async || {
        tokio::spawn(async {
            sleep(Duration::from_millis(200)).await;
            tokio::time::pause();
        });
        ([("etag", "1")], Body::from_stream(futures::stream::pending::<std::io::Result<String>>()))
    };
    let store = create_sas_store(start_mock_account(Router::new().fallback(stalling_handler)).await);
    assert_unavailable(store.get("job", None).await, "request timed out after");
}
