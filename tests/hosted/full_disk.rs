//! `serve` on a full disk: under a file size limit, and on a small tmpfs in a private mount namespace.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use crate::support::prelude::*;

#[tokio::test(flavor = "multi_thread")]
async fn full_disk_rejects_new_jobs_serves_existing_jobs_and_loses_no_response() {
    let (fixture, client) = (ServeFixture::new(Profile::instant()), create_client());
    let region = &fixture.region;
    // With SIGXFSZ ignored, a write beyond the limit fails instead of terminating the process.
    let serve = fixture.start_wrapped_serve(&["sh", "-c", r#"trap '' XFSZ; exec "$0" "$@""#], &[], &[]);

    let finished_job = serve.run_prompt("finished").await;
    let running_job = serve.submit_prompt("[[think:8]]").await;
    wait_until("the call has started", async || region.get_stats().call_count == 2).await;
    serve.set_soft_limit("fsize", "0");

    let rejection = serve.build_chat_post("rejected").send().await.unwrap();
    assert_eq!(rejection.headers()["x-ms-error-code"], "storage_unavailable");
    assert_eq!(client.get(get_job_url(&finished_job, "result_url")).send().await.unwrap().status(), 200);
    wait_until("the model has responded", async || region.get_stats().success_count == 2).await;
    let pending_response =
        client.get(format!("{}&wait=2", get_job_url(&running_job, "result_url"))).send().await.unwrap();
    assert_eq!(pending_response.status(), 202);

    serve.set_soft_limit("fsize", "unlimited");
    let job = wait_for_completion(&client, &running_job).await;
    assert_eq!(get_result_text(&job), region.generate_text("[[think:8]]"));
    assert_outcomes(&job, &["succeeded"]);
    assert_eq!(serve.run_prompt("later").await["status"], "succeeded");
    assert_eq!(region.get_stats().call_count, 3);
}

const TMPFS_BYTES: u64 = 24 << 20;

/// Stays mounted while the stdin of `namespace_process` is open.
struct Tmpfs {
    namespace_process: Child,
    mount_point: TempDir,
}

impl Tmpfs {
    /// Returns `None` if the kernel does not allow unprivileged user namespaces.
    fn mount() -> Option<Tmpfs> {
        let mount_point = tempfile::tempdir().unwrap();
        let mount_script =
            format!(r#"mount -t tmpfs -o size={TMPFS_BYTES} tmpfs "$0" && echo mounted && exec cat"#);
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--mount", "sh", "-c", &mount_script]).arg(mount_point.path());
        let namespace_process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut tmpfs = Tmpfs { namespace_process, mount_point };
        let first_line = BufReader::new(tmpfs.namespace_process.stdout.take().unwrap()).lines().next();
        first_line.map(|_| tmpfs)
    }

    fn start_serve(&self, fixture: &ServeFixture, settings: &[(&str, &str)]) -> ServeProcess {
        let target_argument = format!("--target={}", self.namespace_process.id());
        let wrapper = ["nsenter", &target_argument, "--user", "--mount", "--preserve-credentials"];
        let data_directory = self.mount_point.path().join("data");
        fixture.start_wrapped_serve(&wrapper, settings, &["--data", data_directory.to_str().unwrap()])
    }

    fn get_filler_path(&self) -> PathBuf {
        format!("/proc/{}/root{}/filler", self.namespace_process.id(), self.mount_point.path().display())
            .into()
    }

    fn fill(&self) {
        let mut filler_file = File::create(self.get_filler_path()).unwrap();
        let error = io::copy(&mut io::repeat(0).take(TMPFS_BYTES), &mut filler_file).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::StorageFull);
    }
}

impl Drop for Tmpfs {
    fn drop(&mut self) {
        // `wait` closes the child's stdin first.
        let _ = self.namespace_process.wait();
    }
}

async fn get_health(serve: &ServeProcess) -> Value {
    create_client().get(format!("{}/ops/health", serve.url)).send().await.unwrap().json().await.unwrap()
}

/// Rebuilds the status URL of `job` for `serve`, whose port changes with each start.
fn build_status_url(serve: &ServeProcess, job: &Value) -> String {
    format!("{}/status/{}", serve.url, get_status_url(job).split_once("/status/").unwrap().1)
}

#[tokio::test(flavor = "multi_thread")]
async fn full_disk_is_reported_and_allows_reads_deletion_and_restart() {
    let Some(tmpfs) = Tmpfs::mount() else { return eprintln!("skipped: user namespaces are unavailable") };
    let (client, fixture) = (create_client(), ServeFixture::new(Profile::instant()));
    let region = &fixture.region;

    let serve = tmpfs.start_serve(&fixture, &[]);
    let finished_job = serve.run_prompt("finished").await;
    region.set_condition(Condition::Hung);
    let large_job = serve.submit_prompt(&" ".repeat(2 << 20)).await;
    wait_until("the call has started", async || region.get_stats().call_count == 2).await;

    // The reserved disk space is still allocated at the first start, and released at the second.
    drop(serve);
    tmpfs.fill();
    drop(tmpfs.start_serve(&fixture, &[]));
    let serve = tmpfs.start_serve(&fixture, &[]);
    while fetch_status_code(serve.build_chat_post(&" ".repeat(15_000))).await == 202 {}
    assert_eq!(fetch_status_code(serve.build_chat_post("rejected")).await, 503);
    let health = get_health(&serve).await;
    assert_eq!(health["status"], "down");
    assert!(health["problems"][0].as_str().unwrap().contains("disk is full"), "{health}");

    // Simulates another program that consumes the released space and later frees it.
    drop(serve);
    let filler_file = File::options().write(true).open(tmpfs.get_filler_path()).unwrap();
    let filler_length = filler_file.metadata().unwrap().len();
    tmpfs.fill();
    let serve = tmpfs.start_serve(&fixture, &[]);
    assert_eq!(get_health(&serve).await["status"], "down");
    let job = fetch_json(client.get(build_status_url(&serve, &finished_job))).await;
    assert_eq!(get_result_text(&job), region.generate_text("finished"));

    filler_file.set_len(filler_length).unwrap();
    drop(filler_file);
    region.set_condition(Condition::Healthy);
    assert_eq!(fetch_status_code(client.delete(build_status_url(&serve, &large_job))).await, 204);
    assert_eq!(get_health(&serve).await["problems"], json!([]));
    let job = serve.run_prompt("after deletion").await;
    assert_eq!(get_result_text(&job), region.generate_text("after deletion"));

    // This request is larger than the database pages that the deletion freed.
    let prompt = " ".repeat(3 << 20);
    assert_eq!(fetch_status_code(serve.build_chat_post(&prompt)).await, 503);
    fs::remove_file(tmpfs.get_filler_path()).unwrap();
    wait_until("the request is accepted", async || {
        fetch_status_code(serve.build_chat_post(&prompt)).await == 202
    })
    .await;

    // SQLite would resolve the path under /proc in the outer mount namespace, so check a copy instead.
    drop(serve);
    let copy_directory = tempfile::tempdir().unwrap();
    for name in ["outlast.db", "outlast.db-wal"] {
        fs::copy(tmpfs.get_filler_path().with_file_name("data").join(name), copy_directory.path().join(name))
            .unwrap();
    }
    let db = rusqlite::Connection::open(copy_directory.path().join("outlast.db")).unwrap();
    assert_eq!(db.query_row("PRAGMA integrity_check", [], |row| row.get::<_, String>(0)).unwrap(), "ok");
}

#[tokio::test(flavor = "multi_thread")]
async fn sweep_frees_space_on_a_full_disk() {
    let Some(tmpfs) = Tmpfs::mount() else { return eprintln!("skipped: user namespaces are unavailable") };
    let fixture = ServeFixture::new(Profile { tokens_per_chunk: 1000, ..Profile::instant() });
    let settings = [("OUTLAST__RETENTION", "1s")];

    let serve = tmpfs.start_serve(&fixture, &settings);
    for _ in 0..8 {
        serve.submit_prompt("[[tokens:16000]]").await;
    }
    wait_until("the queue is empty", async || get_health(&serve).await["backlog"]["interactive"] == 0).await;
    tmpfs.fill();
    assert_eq!(get_health(&serve).await["status"], "down");
    assert_eq!(get_health(&serve).await["coverage"]["jobs_read"], 8);

    // `serve` sweeps at startup, so wait for the retention period to expire.
    drop(serve);
    sleep(Duration::from_secs(1)).await;
    let serve = tmpfs.start_serve(&fixture, &settings);
    wait_until("the jobs are deleted", async || get_health(&serve).await["coverage"]["jobs_read"] == 0).await;
    serve.submit_prompt("after the sweep").await;
}
