use std::process::{Command, Stdio};

use tokio::io::{AsyncBufReadExt, BufReader};

use crate::support::prelude::*;
use crate::{assert_exit_code, run_dashboard_scenario};

#[tokio::test]
async fn demo_prints_its_walkthrough_serves_requests_and_cleans_up() {
    let (directory, user_region) =
        (tempfile::tempdir().unwrap(), Region::new("theirs", Profile::instant(), 1));
    let server = user_region.listen().unwrap();
    let url = server.get_url();
    let settings = [
        ("AZURE_OPENAI_ENDPOINT", url.as_str()),
        ("AZURE_OPENAI_API_KEY", "their-key"),
        ("OUTLAST__WEBHOOK__URL", &url),
        ("OUTLAST__PUBLIC_URL", &url),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", &url),
        ("HTTP_PROXY", &url),
        ("AzureWebJobsStorage", "nonsense"),
        ("TMPDIR", directory.path().to_str().unwrap()),
    ];
    let mut command = tokio::process::Command::from(build_outlast_command(directory.path(), &settings));
    let mut demo_process =
        command.args(["demo", "--port", "0"]).stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let mut stdout_lines = BufReader::new(demo_process.stdout.take().unwrap()).lines();
    let mut output = String::new();
    while !output.contains("Ctrl-C") {
        output += &(stdout_lines
            .next_line()
            .await
            .unwrap()
            .unwrap_or_else(|| panic!("demo exited early:\n{output}"))
            + "\n");
    }

    let mut remaining_output = output.as_str();
    let job_steps = ["202 Accepted", "200 OK", "succeeded"];
    let failover_steps = ["east: outage (HTTP 503", "west: succeeded", "Simulated answer"];
    let healthy_steps = ["east: succeeded", "Simulated answer", "completed in east", "goes down"];
    let responses_steps =
        ["completed in west", "still running at the service: 1", "completed. Model calls: 1\n"];
    for step in [&job_steps[..], &healthy_steps, &job_steps, &failover_steps, &responses_steps].concat() {
        let split_result = remaining_output.split_once(step);
        remaining_output =
            split_result.unwrap_or_else(|| panic!("{step} is missing or out of order:\n{output}")).1;
    }

    let input_token_counts: Vec<u32> = output
        .lines()
        .filter_map(|line| line.strip_suffix(" input tokens")?.rsplit(' ').next()?.parse().ok())
        .collect();
    // The second turn's input includes the first turn's input and its 20 output tokens.
    assert!(input_token_counts[1] > input_token_counts[0] + 20, "{output}");

    let curl_command = output.lines().find(|line| line.trim().starts_with("curl ")).unwrap();
    let mut shell = Command::new("sh");
    shell.args(["-c", curl_command]).env("no_proxy", "*");
    let job: Value = serde_json::from_str(&assert_exit_code(0, shell).await).unwrap();
    assert!(get_result_text(&job).starts_with("Simulated answer"));

    let dashboard_url = output.split_whitespace().find(|word| word.ends_with("/ops")).unwrap();
    let completions_url = dashboard_url.replace("/ops", "/openai/v1/chat/completions");
    let request = create_client().post(completions_url).bearer_auth("demo");
    assert_eq!(fetch_status_code(request.json(&build_chat_request("hello"))).await, 200);

    let cross_site_request = create_client()
        .put(format!("{dashboard_url}/regions/east/down"))
        .header("origin", "https://other.example");
    assert_eq!(cross_site_request.send().await.unwrap().status(), 403);
    for (path, status) in [("north/down", 404), ("east/on_fire", 400)] {
        let request = create_client().put(format!("{dashboard_url}/regions/{path}"));
        assert_eq!(fetch_status_code(request).await, status);
    }
    run_dashboard_scenario(&["demo", dashboard_url]).await;

    let mut second_demo = build_outlast_command(directory.path(), &settings);
    let port = url::Url::parse(dashboard_url).unwrap().port().unwrap().to_string();
    second_demo.args(["demo", "--port", &port]);
    assert!(assert_exit_code(1, second_demo).await.contains("--port"));

    assert_eq!(user_region.get_stats().call_count, 0);
    if cfg!(unix) {
        let mut kill_command = Command::new("sh");
        kill_command.args(["-c", &format!("kill -INT {}", demo_process.id().unwrap())]);
        assert_exit_code(0, kill_command).await;
        assert!(demo_process.wait().await.unwrap().success());
        assert_eq!(std::fs::read_dir(directory.path()).unwrap().count(), 0);
    }
}
