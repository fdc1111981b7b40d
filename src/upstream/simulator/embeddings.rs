//! Simulated embeddings. As on Azure, a deployment serves either embeddings or chat completions.

use base64::prelude::{BASE64_STANDARD, Engine};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use serde::Deserialize;
use serde_json::{Value, json};

use super::MockResponse;
use crate::runtime::compute_digest;

const MAX_INPUTS: usize = 2048;
const DEFAULT_DIMENSIONS: u16 = 1536;

#[derive(Clone, Debug, Deserialize)]
pub struct EmbeddingsRequest {
    pub model: Option<String>,
    input: Value,
    dimensions: Option<u16>,
    encoding_format: Option<String>,
}

pub(super) fn is_embeddings_deployment(name: &str) -> bool {
    name.contains("embed")
}

/// The vector of one input, which is a string or a token array. It differs between models.
pub fn compute_embedding(model: &str, input: &Value, dimensions: u16) -> Vec<f32> {
    let seed = u128::from_be_bytes(compute_digest([model.as_bytes(), input.to_string().as_bytes()]).0);
    let mut rng = SmallRng::seed_from_u64(seed as u64);
    (0..dimensions).map(|_| rng.random_range(-0.1..0.1)).collect()
}

impl EmbeddingsRequest {
    pub(super) fn parse(body: &[u8]) -> Result<EmbeddingsRequest, String> {
        let request: EmbeddingsRequest =
            serde_json::from_slice(body).map_err(|error| format!("Invalid request body: {error}."))?;
        if !(1..=MAX_INPUTS).contains(&request.list_inputs().len()) {
            return Err(format!("Invalid 'input': array length must be between 1 and {MAX_INPUTS}."));
        }
        Ok(request)
    }

    pub fn list_inputs(&self) -> &[Value] {
        match &self.input {
            Value::Array(items) if !items.first().is_some_and(Value::is_number) => items,
            input => std::slice::from_ref(input),
        }
    }

    pub(super) fn count_tokens(&self) -> u64 {
        let count_input_tokens = |input: &Value| match input {
            Value::String(text) => text.chars().count().div_ceil(4),
            input => input.as_array().map_or(0, Vec::len),
        };
        self.list_inputs().iter().map(count_input_tokens).sum::<usize>() as u64
    }

    pub(super) fn build_response(&self, model: &str) -> MockResponse {
        let items = self.list_inputs().iter().enumerate().map(|(index, input)| {
            let vector = compute_embedding(model, input, self.dimensions.unwrap_or(DEFAULT_DIMENSIONS));
            let embedding = if self.encoding_format.as_deref() == Some("base64") {
                let bytes: Vec<u8> = vector.into_iter().flat_map(f32::to_le_bytes).collect();
                format!("\"{}\"", BASE64_STANDARD.encode(bytes))
            } else {
                serde_json::to_string(&vector).expect("the components are finite")
            };
            format!(r#"{{"object":"embedding","index":{index},"embedding":{embedding}}}"#)
        });
        let (data, tokens) = (items.collect::<Vec<_>>().join(","), self.count_tokens());
        let (model, usage) = (json!(model), json!({"prompt_tokens": tokens, "total_tokens": tokens}));
        let body = format!(r#"{{"object":"list","data":[{data}],"model":{model},"usage":{usage}}}"#);
        MockResponse::from_status(200)
            .with_header("content-type", "application/json")
            .with_chunk(Default::default(), body)
    }
}
