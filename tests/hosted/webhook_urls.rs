use crate::support::prelude::*;

#[tokio::test]
async fn forwarded_host_header_does_not_affect_webhook_urls_under_serve() {
    let (sender, mut events) = tokio::sync::mpsc::unbounded_channel();
    let receiver = Router::new().fallback(async move |Json(event): Json<Value>| sender.send(event).unwrap());
    let webhook_url = start_mock_server(receiver).await;
    let fixture = ServeFixture::new(Profile::instant());
    let serve = fixture.start_serve(&[
        ("OUTLAST__WEBHOOK__URL", &webhook_url),
        ("OUTLAST__WEBHOOK__SECRET", "whsec_c2VjcmV0"),
    ]);

    submit_job(serve.build_chat_post("hello").header("x-forwarded-host", "elsewhere.example")).await;
    let event = timeout(Duration::from_secs(60), events.recv()).await.unwrap().unwrap();
    assert!(get_job_url(&event["data"], "result_url").starts_with(&serve.url), "{event}");
}
