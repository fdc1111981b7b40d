//! A Python peer that runs as a child process.

use std::process::Stdio;
use std::sync::Arc;

use async_trait::async_trait;
use outlast::cli::drill::{BenchmarkTarget, MODEL, Scenario};
use outlast::job::PriorityClass;
use outlast::upstream::simulator::FirstToken;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, Command};
use tokio::sync::oneshot;

use crate::support::peers;

const REQUEST_TIMEOUT_SECONDS: u64 = 30;

type PendingRequests = Vec<Option<oneshot::Sender<Option<String>>>>;

pub struct Peer {
    stdin: tokio::sync::Mutex<ChildStdin>,
    pending_requests: Arc<Mutex<PendingRequests>>,
    _process: Child,
}

impl Peer {
    pub async fn start(kind: &str, scenario: &Scenario, endpoints: Vec<String>) -> Peer {
        // Extend the timeout by the maximum reasoning time, as a real client would.
        let reasoning_seconds = match scenario.first_token {
            FirstToken::Reasoning { max_delay: max_reasoning_delay, .. } => max_reasoning_delay.as_secs(),
            FirstToken::Fixed(_) => 0,
        };
        let config = json!({
            "kind": kind,
            "model": MODEL,
            "endpoints": endpoints,
            "tpm": scenario.quota.map(|quota| quota.tpm),
            "rpm": scenario.quota.and_then(|quota| quota.rpm),
            "timeout": REQUEST_TIMEOUT_SECONDS + reasoning_seconds,
        });
        let mut command = Command::from(peers::build_python_command());
        command.arg("-B").arg(peers::get_file_path("contender.py")).arg(config.to_string());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true);
        let mut process = command.spawn().unwrap();
        let mut response_lines = BufReader::new(process.stdout.take().unwrap()).lines();
        assert_eq!(
            response_lines.next_line().await.unwrap().as_deref(),
            Some("ready"),
            "{command:?} did not start"
        );

        let pending_requests = Arc::<Mutex<PendingRequests>>::default();
        let senders = pending_requests.clone();
        tokio::spawn(async move {
            while let Ok(Some(line)) = response_lines.next_line().await {
                let (request_index, text): (usize, Option<String>) = serde_json::from_str(&line).unwrap();
                let _ = senders.lock()[request_index].take().map(|sender| sender.send(text));
            }
            senders.lock().clear();
        });
        Peer { stdin: process.stdin.take().unwrap().into(), pending_requests, _process: process }
    }
}

#[async_trait]
impl BenchmarkTarget for Peer {
    async fn complete_chat(&self, request: Value, _class: PriorityClass) -> Option<String> {
        let (sender, receiver) = oneshot::channel();
        let request_line = {
            let mut pending_requests = self.pending_requests.lock();
            pending_requests.push(Some(sender));
            format!("{}\n", json!([pending_requests.len() - 1, request]))
        };
        self.stdin
            .lock()
            .await
            .write_all(request_line.as_bytes())
            .await
            .expect("the peer process closed stdin");
        receiver.await.expect("the peer process exited without responding")
    }
}
