//! Reads the input file of requests line by line.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use bytes::Bytes;
use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};
use fs_err::File;
use serde_json::value::{RawValue, to_raw_value};
use strum::VariantArray;

use super::entry::EntryError;
use crate::job::Code;
use crate::protocol::ApiKind;
use crate::protocol::raw_json::Fields;
use crate::runtime::{Digest, compute_digest};

/// The maximum request size of a function app.
const MAX_LINE_BYTES: u64 = 100 << 20;

/// Reads the non-blank lines of a text file.
pub(super) struct LineReader {
    reader: BufReader<DecodeReaderBytes<File, Vec<u8>>>,
    buffer: Vec<u8>,
    line_number: u64,
}

impl LineReader {
    pub fn open(path: &Path) -> io::Result<LineReader> {
        // Invalid UTF-8 must fail its line rather than be replaced.
        let decoder =
            DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(File::open(path)?);
        let reader = BufReader::with_capacity(1 << 16, decoder);
        Ok(LineReader { reader, buffer: Vec::new(), line_number: 0 })
    }

    /// Returns the line number and content. A line over `MAX_LINE_BYTES` is truncated.
    pub fn read_line(&mut self) -> io::Result<Option<(u64, &[u8])>> {
        loop {
            self.buffer.clear();
            if self.reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut self.buffer)? == 0 {
                return Ok(None);
            }
            if !self.buffer.ends_with(b"\n") {
                self.reader.skip_until(b'\n')?;
            }
            self.line_number += 1;
            if !self.get_trimmed_line().is_empty() {
                return Ok(Some((self.line_number, self.get_trimmed_line())));
            }
        }
    }

    /// Also strips a byte order mark, which concatenated files can have on any line.
    fn get_trimmed_line(&self) -> &[u8] {
        self.buffer.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.buffer).trim_ascii()
    }
}

pub(super) struct InputReader {
    line_reader: LineReader,
    default_api: ApiKind,
    output_limit: Option<Box<RawValue>>,
    /// Occurrences of each line's content. Identical lines are separate samples, each with its own job.
    repeat_counts: HashMap<Digest, u32>,
}

pub(super) struct InputLine {
    pub line_number: u64,
    pub id: Digest,
    pub custom_id: Option<Box<RawValue>>,
    pub request: Result<(ApiKind, Bytes), EntryError>,
}

impl InputReader {
    /// Returns `None` for a pipe, which can be read only once.
    pub fn count_lines(path: &Path) -> io::Result<Option<u64>> {
        let file_type = fs_err::metadata(path)?.file_type();
        if !file_type.is_file() && !file_type.is_dir() {
            return Ok(None);
        }
        let (mut line_reader, mut line_count) = (LineReader::open(path)?, 0);
        while line_reader.read_line()?.is_some() {
            line_count += 1;
        }
        Ok(Some(line_count))
    }

    pub fn open(path: &Path, default_api: ApiKind, output_limit: Option<u32>) -> io::Result<InputReader> {
        let output_limit = output_limit.as_ref().map(to_raw_value).transpose()?;
        let line_reader = LineReader::open(path)?;
        Ok(InputReader { line_reader, default_api, output_limit, repeat_counts: HashMap::new() })
    }

    pub fn read_line(&mut self) -> io::Result<Option<InputLine>> {
        let Some((line_number, text)) = self.line_reader.read_line()? else { return Ok(None) };
        let content_digest = compute_digest([text]);
        let repeat_count =
            self.repeat_counts.entry(content_digest).and_modify(|count| *count += 1).or_default();
        let id = compute_digest([&content_digest.0[..], &repeat_count.to_le_bytes()]);
        let fields = parse_line_fields(text);
        let custom_id =
            fields.as_ref().ok().and_then(|fields| fields.get("custom_id")).map(ToOwned::to_owned);
        let request = fields
            .and_then(|fields| build_request_body(fields, self.default_api, self.output_limit.as_deref()));
        Ok(Some(InputLine { line_number, id, custom_id, request }))
    }
}

fn parse_line_fields(text: &[u8]) -> Result<Fields<'_>, EntryError> {
    if text.len() as u64 >= MAX_LINE_BYTES {
        return Err(EntryError::new(Code::RequestTooLarge, "the line is over 100 MiB: shorten it"));
    }
    let build_json_error = |message: String| EntryError::new(Code::InvalidJson, message);
    let text = str::from_utf8(text).map_err(|error| {
        build_json_error(format!("byte {} is not UTF-8: save the file as UTF-8", error.valid_up_to() + 1))
    })?;
    if text.starts_with('[') {
        return Err(build_json_error(
            "the line is a JSON array: write one request per line, as `jq -c '.[]'` does".into(),
        ));
    }
    if !text.starts_with('{') {
        return Err(build_json_error(
            "the line is not a JSON object: write one complete request per line".into(),
        ));
    }
    serde_json::from_str(text).map_err(|error| {
        let cause = error.to_string().replace("line 1 ", "");
        let hint = if text.contains('\r') {
            "end lines with LF or CRLF, not CR"
        } else {
            "write one complete request per line"
        };
        build_json_error(format!("the line is not valid JSON ({cause}): {hint}"))
    })
}

/// `default_api` applies unless the line is in OpenAI's batch format and has a `url`.
fn build_request_body<'a>(
    line_fields: Fields<'a>,
    default_api: ApiKind,
    output_limit: Option<&'a RawValue>,
) -> Result<(ApiKind, Bytes), EntryError> {
    let build_request_error = |message: &str| EntryError::new(Code::InvalidRequest, message);
    let (api, mut fields) = match line_fields.get("body").filter(|_| line_fields.get("messages").is_none()) {
        Some(body) => (
            line_fields.read::<String>("url").map_or(Ok(default_api), |url| find_api_by_url(&url))?,
            serde_json::from_str(body.get())
                .map_err(|_| build_request_error("`body` must be a request, as an object"))?,
        ),
        None => (default_api, line_fields),
    };
    // No client reads these jobs' streams, and streaming would cost storage writes.
    for name in ["custom_id", "stream", "stream_options"] {
        fields.remove(name);
    }
    let limit_fields: &[&str] = match api {
        ApiKind::ChatCompletions => &["max_tokens", "max_completion_tokens"],
        ApiKind::Responses => &["max_output_tokens"],
        ApiKind::Embeddings | ApiKind::ResponsesCompact => &[],
    };
    if let Some((name, output_limit)) = limit_fields.first().zip(output_limit)
        && limit_fields.iter().all(|name| fields.get(name).is_none())
    {
        fields.set(name, output_limit);
    }
    let body = serde_json::to_vec(&fields).map_err(|error| build_request_error(&error.to_string()))?;
    let request = api.get_protocol().parse_request(body, u32::MAX);
    let request = request.map_err(|error| build_request_error(&error.to_string()))?;
    Ok((api, String::from(Box::<str>::from(request.body)).into()))
}

fn find_api_by_url(url: &str) -> Result<ApiKind, EntryError> {
    let url = url.trim().trim_end_matches('/').to_ascii_lowercase();
    let get_path = |api: &ApiKind| api.get_protocol().get_path();
    ApiKind::VARIANTS.iter().copied().find(|api| url.ends_with(get_path(api))).ok_or_else(|| {
        let paths: Vec<_> = ApiKind::VARIANTS.iter().map(|api| format!("/v1/{}", get_path(api))).collect();
        EntryError::new(Code::InvalidRequest, format!("`url` must be one of: {}", paths.join(", ")))
    })
}
