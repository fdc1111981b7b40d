//! The handler process: launch, readiness probe and restart policy.

use std::net::{Ipv4Addr, SocketAddr};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use axum::body::Body;
use http::Request;
use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader};
use tokio::net::TcpSocket;
use tokio::process::{Child, Command};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{HostState, OutputStream, Violation, transport};

const READINESS_PROBE_INTERVAL: Duration = Duration::from_millis(25);
const RESTART_EXIT_CODE: i32 = 200;
const MAX_HANDLER_FAILURES: u32 = 3;
/// Other environment variables are cleared, so that a developer's real API key never reaches a test.
const INHERITED_ENV_VARS: [&str; 6] =
    ["PATH", "HOME", "TMPDIR", "SYSTEMROOT", "RUST_BACKTRACE", "LLVM_PROFILE_FILE"];

#[derive(Clone)]
pub struct HandlerProcess {
    pub pid: u32,
    pub client: transport::Client,
    /// Canceling this token requests SIGKILL and a restart, which `MAX_HANDLER_FAILURES` does not count.
    pub kill_token: CancellationToken,
}

#[derive(Clone)]
enum HandlerStatus {
    Starting,
    /// Persists after exit code 0: the host keeps sending requests to the closed port.
    Ready(HandlerProcess),
    Stopped,
}

pub struct Handler {
    pub address: SocketAddr,
    status: watch::Receiver<HandlerStatus>,
}

impl Handler {
    /// Supervises the handler until `stop_token` is canceled, and cancels it where the real host would stop.
    pub fn start(host: Arc<HostState>, stop_token: CancellationToken) -> Result<Handler> {
        let socket = TcpSocket::new_v4()?;
        socket.set_reuseaddr(true)?;
        socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
        let address = socket.local_addr()?;
        // On Linux the handler can bind the same port, while this socket keeps the port from other tests.
        let port_reservation = cfg!(target_os = "linux").then_some(socket);
        let (sender, status) = watch::channel(HandlerStatus::Starting);
        let supervisor = Supervisor { host, address, status: sender, stop_token };
        tokio::spawn(async move {
            if let Err(error) = supervisor.supervise().await {
                supervisor.host.log.record_violation(Violation::HostStopped { cause: format!("{error:#}") });
            }
            supervisor.stop_token.cancel();
            supervisor.status.send_replace(HandlerStatus::Stopped);
            drop(port_reservation);
        });
        Ok(Handler { address, status })
    }

    pub async fn wait_until_ready(&self) -> Result<HandlerProcess> {
        let is_ready_or_stopped = |status: &HandlerStatus| match status {
            HandlerStatus::Starting => false,
            HandlerStatus::Ready(process) => !process.kill_token.is_cancelled(),
            HandlerStatus::Stopped => true,
        };
        match &*self.status.clone().wait_for(is_ready_or_stopped).await? {
            HandlerStatus::Ready(process) => Ok(process.clone()),
            _ => bail!("the instance has stopped"),
        }
    }

    /// Returns when the process has exited and will not be restarted.
    pub async fn wait_for_stop(&self) {
        let _ = self.status.clone().wait_for(|status| matches!(status, HandlerStatus::Stopped)).await;
    }
}

struct Supervisor {
    host: Arc<HostState>,
    address: SocketAddr,
    status: watch::Sender<HandlerStatus>,
    stop_token: CancellationToken,
}

impl Supervisor {
    async fn supervise(&self) -> Result<()> {
        let mut failure_count = 0;
        while !self.stop_token.is_cancelled() {
            self.status.send_replace(HandlerStatus::Starting);
            let (mut child, process) = self.spawn_process()?;
            let violation = tokio::select! {
                biased;
                () = self.stop_token.cancelled() => None,
                () = process.kill_token.cancelled() => None,
                exit_status = child.wait() => Some(Violation::HandlerExited { code: exit_status?.code() }),
                () = self.probe_readiness(&process) => Some(Violation::HandlerNotReady),
            };
            let _ = child.kill().await;
            let Some(violation) = violation else { continue };
            self.host.log.record_violation(violation.clone());
            match violation {
                Violation::HandlerExited { code: Some(RESTART_EXIT_CODE) } => {}
                Violation::HandlerExited { code: Some(0) }
                    if matches!(*self.status.borrow(), HandlerStatus::Ready(_)) =>
                {
                    self.stop_token.run_until_cancelled(process.kill_token.cancelled()).await;
                }
                Violation::HandlerExited { code: Some(0) } => bail!("the handler exited before it was ready"),
                _ if failure_count + 1 == MAX_HANDLER_FAILURES => {
                    bail!("the handler failed {MAX_HANDLER_FAILURES} times")
                }
                _ => failure_count += 1,
            }
        }
        Ok(())
    }

    fn spawn_process(&self) -> Result<(Child, HandlerProcess)> {
        let HostState { options, config, .. } = &*self.host;
        let (port, worker_id) = (self.address.port().to_string(), transport::generate_guid());
        let mut child = Command::new(&config.executable)
            .args(config.arguments.iter().flat_map(|argument| argument.split_whitespace()))
            .current_dir(&options.app_directory)
            .env_clear()
            .envs(INHERITED_ENV_VARS.iter().filter_map(|name| Some((name, std::env::var_os(name)?))))
            .envs(&options.settings)
            .envs([("FUNCTIONS_CUSTOMHANDLER_PORT", &port), ("FUNCTIONS_HTTPWORKER_PORT", &port)])
            .envs([
                ("FUNCTIONS_CUSTOMHANDLER_WORKER_ID", &worker_id),
                ("FUNCTIONS_HTTPWORKER_ID", &worker_id),
            ])
            .env("FUNCTIONS_APP_ROOT_PATH", &options.app_directory)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .with_context(|| format!("cannot launch {}", config.executable.display()))?;
        let pid = child.id().context("the child process has no pid")?;
        let stdout = child.stdout.take().context("stdout is not piped")?;
        let stderr = child.stderr.take().context("stderr is not piped")?;
        tokio::spawn(capture_output(self.host.clone(), pid, OutputStream::Stdout, stdout));
        tokio::spawn(capture_output(self.host.clone(), pid, OutputStream::Stderr, stderr));
        let client = transport::create_client();
        Ok((child, HandlerProcess { pid, client, kill_token: CancellationToken::new() }))
    }

    /// Sets `HandlerStatus::Ready` on the first response. Returns only if `initialization_timeout` expires.
    async fn probe_readiness(&self, process: &HandlerProcess) {
        let build_probe = || Request::get(format!("http://{}/", self.address)).body(Body::empty()).unwrap();
        let first_response = async {
            while process.client.request(build_probe()).await.is_err() {
                sleep(READINESS_PROBE_INTERVAL).await;
            }
        };
        if timeout(self.host.config.initialization_timeout, first_response).await.is_ok() {
            self.status.send_replace(HandlerStatus::Ready(process.clone()));
            std::future::pending().await
        }
    }
}

async fn capture_output(host: Arc<HostState>, pid: u32, stream: OutputStream, pipe: impl AsyncRead + Unpin) {
    let mut output_lines = BufReader::new(pipe).split(b'\n');
    while let Ok(Some(line)) = output_lines.next_segment().await {
        host.log.record_line(pid, stream, String::from_utf8_lossy(&line).into_owned());
    }
}
