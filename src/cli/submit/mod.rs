//! The bulk client: submits a file of requests and writes their results in input order.
//!
//! A run can be killed at any point and resumed. Results are looked up by the digest of their input line, in
//! the journal or the previous output. Jobs in progress are looked up by their idempotency key.

mod api_client;
mod endpoint;
mod entry;
mod input;
mod journal;
mod output;
mod progress;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::ensure;
use tokio::task::JoinSet;

use self::api_client::ApiClient;
pub use self::endpoint::SubmitEndpoint;
use self::entry::ResultEntry;
use self::input::{InputLine, InputReader};
use self::output::{OutputIndex, OutputWriter};
use self::progress::Progress;
pub use self::progress::SubmitSummary;
use crate::protocol::ApiKind;
use crate::runtime::compute_digest;

pub struct SubmitOptions {
    pub input: PathBuf,
    pub output: PathBuf,
    pub endpoint: SubmitEndpoint,
    pub api: ApiKind,
    pub max_tokens: Option<u32>,
    pub retry_failed: bool,
    pub max_outstanding: u32,
}

struct SubmitRun<'a> {
    options: &'a SubmitOptions,
    client: Arc<ApiClient>,
    writer: OutputWriter,
    progress: Progress,
    jobs: JoinSet<anyhow::Result<(OutputIndex, ResultEntry)>>,
}

/// Returns an error only if the whole run must stop. Failed lines are counted in the summary.
pub async fn run(options: &SubmitOptions) -> anyhow::Result<SubmitSummary> {
    let SubmitOptions { input: input_path, endpoint, max_outstanding, .. } = options;
    let line_count = InputReader::count_lines(input_path)?;
    ensure!(
        line_count != Some(0),
        "{} contains no requests: write one JSON object per line",
        input_path.display()
    );
    let mut reader = InputReader::open(input_path, options.api, options.max_tokens)?;

    let (writer, progress) = (OutputWriter::open(&options.output)?, Progress::new(line_count));
    let client = Arc::new(ApiClient::new(endpoint.clone(), *max_outstanding, progress.create_printer())?);
    let mut run = SubmitRun { options, client, writer, progress, jobs: JoinSet::new() };
    while let Some(line) = reader.read_line()? {
        run.submit_line(line).await?;
        run.collect_results(options.max_outstanding as usize - 1).await?;
    }
    run.collect_results(0).await?;
    let orphaned_results = run.writer.finish()?;
    Ok(run.progress.finish(orphaned_results))
}

impl SubmitRun<'_> {
    async fn submit_line(
        &mut self,
        InputLine { line_number, id, custom_id, request }: InputLine,
    ) -> anyhow::Result<()> {
        let (index, empty_entry) =
            (self.writer.reserve_index(), ResultEntry::new(id, line_number, custom_id));
        let (api, body) = match request {
            Ok(request) => request,
            Err(error) => {
                return self.record_result(index, &ResultEntry { error: Some(error), ..empty_entry });
            }
        };
        let failed_job_id = match self.writer.take_previous_result(id)? {
            Some((entry, _)) if entry.error.is_some() && self.options.retry_failed => entry.job_id,
            Some((entry, span)) => {
                self.progress.record_result(&ResultEntry { line: line_number, ..entry }, true);
                return self.writer.write_in_order(index, line_number, span);
            }
            None => None,
        };
        // Hashing `failed_job_id` makes a retry a new job, whose key is stable if this run is interrupted.
        let failed_job_id = failed_job_id.unwrap_or_default();
        let digest_inputs = [self.writer.get_run_id().as_bytes(), &id.0, failed_job_id.as_bytes(), &body];
        let idempotency_key = compute_digest(digest_inputs).to_string();
        let (client, memory_permit) = (self.client.clone(), self.client.reserve_memory(body.len()).await);
        self.jobs.spawn(async move {
            Ok((index, client.run_job(empty_entry, &idempotency_key, api, body, memory_permit).await?))
        });
        Ok(())
    }

    /// Records the available results, and waits until at most `max_outstanding` jobs are unfinished.
    async fn collect_results(&mut self, max_outstanding: usize) -> anyhow::Result<()> {
        loop {
            let mut join_result = self.jobs.try_join_next();
            if join_result.is_none() && self.jobs.len() > max_outstanding {
                self.writer.flush()?;
                join_result = self.jobs.join_next().await;
            }
            let Some(join_result) = join_result else { return Ok(()) };
            let (index, entry) = join_result??;
            self.record_result(index, &entry)?;
        }
    }

    fn record_result(&mut self, index: OutputIndex, entry: &ResultEntry) -> anyhow::Result<()> {
        self.progress.record_result(entry, false);
        self.writer.record_result(index, entry)
    }
}
