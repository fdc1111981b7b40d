//! A per-instance wrapper of a shared [`MemoryStore`] that injects latency and faults.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use outlast::runtime::Time;
use outlast::storage::{
    MemoryStore, Message, Page, Precondition, Queue, ReadResult, Store, StoreError, Version,
};
use parking_lot::Mutex;
use tokio::time::sleep;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum StoreOperation {
    Get,
    Put,
    Delete,
    List,
    Append,
    ReadLog,
    Send,
    Receive,
    Acknowledge,
    Peek,
}

#[derive(Clone, Debug, Hash)]
pub struct StoreCall {
    pub operation: StoreOperation,
    /// A blob key, a key prefix or a queue name.
    pub key: String,
    /// The payload of a put or an append.
    pub body: Bytes,
}

/// The fault to inject into one call. The duration is the call's latency, except in `AppliedLate`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoreFault {
    /// The call succeeds.
    Latency(Duration),
    /// The call fails without being applied.
    Rejected(Duration),
    /// The call is applied, but returns an error.
    ResponseLost(Duration),
    /// The call is applied twice, as when the SDK retries after a lost response.
    Duplicated(Duration),
    /// The call fails immediately, and is applied after this delay.
    AppliedLate(Duration),
}

impl StoreFault {
    pub const NONE: StoreFault = StoreFault::Latency(Duration::ZERO);
    pub const REJECTED: StoreFault = StoreFault::Rejected(Duration::from_millis(10));
    pub const RESPONSE_LOST: StoreFault = StoreFault::ResponseLost(Duration::from_millis(10));
    /// Fails after the Azure store's request timeout.
    pub const TIMEOUT: StoreFault = StoreFault::Rejected(Duration::from_secs(10));
}

pub fn count_operations(calls: &[StoreCall], operation: StoreOperation) -> usize {
    calls.iter().filter(|call| call.operation == operation).count()
}

type FaultRule = Box<dyn FnMut(&StoreCall) -> StoreFault + Send>;
type Observer = Arc<dyn Fn(&StoreCall) + Send + Sync>;

#[derive(Default)]
struct InjectorState {
    fault_rule: Option<FaultRule>,
    observer: Option<Observer>,
    is_exclusive: bool,
}

#[derive(Clone)]
pub struct FaultInjectingStore {
    memory_store: MemoryStore,
    state: Arc<Mutex<InjectorState>>,
}

impl FaultInjectingStore {
    pub fn new(memory_store: MemoryStore) -> FaultInjectingStore {
        FaultInjectingStore { memory_store, state: Arc::default() }
    }

    pub fn set_fault_rule(&self, rule: impl FnMut(&StoreCall) -> StoreFault + Send + 'static) {
        self.state.lock().fault_rule = Some(Box::new(rule));
    }

    /// Injects `fault` only into the calls that match `predicate`.
    pub fn inject_fault_if(
        &self,
        fault: StoreFault,
        mut predicate: impl FnMut(&StoreCall) -> bool + Send + 'static,
    ) {
        self.set_fault_rule(move |call| if predicate(call) { fault } else { StoreFault::NONE });
    }

    pub fn set_latency_ms(&self, latency_ms: u64) {
        self.set_fault_rule(move |_| StoreFault::Latency(Duration::from_millis(latency_ms)));
    }

    /// Makes `is_shared` return false, as the embedded store does.
    pub fn set_exclusive(&self) {
        self.state.lock().is_exclusive = true;
    }

    pub fn clear_faults(&self) {
        self.state.lock().fault_rule = None;
    }

    /// `observer` is invoked when a call is applied.
    pub fn set_observer(&self, observer: impl Fn(&StoreCall) + Send + Sync + 'static) {
        self.state.lock().observer = Some(Arc::new(observer));
    }

    /// Returns a log that receives every call applied from now on.
    pub fn record_calls(&self) -> Arc<Mutex<Vec<StoreCall>>> {
        let calls = Arc::<Mutex<Vec<StoreCall>>>::default();
        let call_log = calls.clone();
        self.set_observer(move |call| call_log.lock().push(call.clone()));
        calls
    }

    async fn run_with_fault<T: Send + 'static, F: Future<Output = Result<T, StoreError>> + Send>(
        &self,
        (operation, key, body): (StoreOperation, &str, Bytes),
        execute: impl FnOnce(MemoryStore, StoreCall) -> F + Clone + Send + Sync + 'static,
    ) -> Result<T, StoreError> {
        let call = StoreCall { operation, key: key.to_owned(), body };
        let (fault, observer) = {
            let InjectorState { fault_rule: rule, observer, .. } = &mut *self.state.lock();
            (rule.as_mut().map_or(StoreFault::NONE, |rule| rule(&call)), observer.clone())
        };
        let memory_store = self.memory_store.clone();
        let apply_call = move || {
            let (future, observer, call) =
                (execute.clone()(memory_store.clone(), call.clone()), observer.clone(), call.clone());
            async move { future.await.inspect(|_| observer.iter().for_each(|observer| observer(&call))) }
        };
        let create_error = || Err(StoreError::Unavailable("injected storage fault".to_owned()));
        match fault {
            StoreFault::Latency(delay) => run_with_latency(delay, apply_call()).await,
            StoreFault::Rejected(delay) => run_with_latency(delay, async { create_error() }).await,
            StoreFault::ResponseLost(delay) => run_with_latency(delay, apply_call())
                .await
                .map_or_else(|_| create_error(), |_| create_error()),
            StoreFault::Duplicated(delay) => {
                drop(run_with_latency(delay, apply_call()).await);
                run_with_latency(delay, apply_call()).await
            }
            StoreFault::AppliedLate(delay) => {
                tokio::spawn(async move {
                    sleep(delay).await;
                    drop(apply_call().await);
                });
                create_error()
            }
        }
    }
}

/// Sleeps for half of `delay` before and after `future`, so that a task can be canceled at either point.
async fn run_with_latency<T>(delay: Duration, future: impl Future<Output = T>) -> T {
    if delay.is_zero() {
        return future.await;
    }
    sleep(delay / 2).await;
    let result = future.await;
    sleep(delay / 2).await;
    result
}

fn build_bodyless_call(operation: StoreOperation, key: &str) -> (StoreOperation, &str, Bytes) {
    (operation, key, Bytes::new())
}

#[async_trait]
impl Store for FaultInjectingStore {
    async fn get(&self, key: &str, cached_version: Option<&Version>) -> Result<ReadResult, StoreError> {
        let cached_version = cached_version.cloned();
        let execute = move |store: MemoryStore, call: StoreCall| async move {
            store.get(&call.key, cached_version.as_ref()).await
        };
        self.run_with_fault(build_bodyless_call(StoreOperation::Get, key), execute).await
    }

    async fn put(
        &self,
        key: &str,
        body: Bytes,
        metadata: &str,
        precondition: Precondition<'_>,
    ) -> Result<Version, StoreError> {
        let (version, unversioned_precondition) = match precondition {
            Precondition::Unconditional => (None, Precondition::Unconditional),
            Precondition::Absent => (None, Precondition::Absent),
            Precondition::Version(version) => (Some(version.clone()), Precondition::Absent),
        };
        let metadata = metadata.to_owned();
        self.run_with_fault((StoreOperation::Put, key, body), move |store, call| async move {
            let precondition = version.as_ref().map_or(unversioned_precondition, Precondition::Version);
            store.put(&call.key, call.body, &metadata, precondition).await
        })
        .await
    }

    async fn delete(&self, key: &str) -> Result<(), StoreError> {
        let execute = |store: MemoryStore, call: StoreCall| async move { store.delete(&call.key).await };
        self.run_with_fault(build_bodyless_call(StoreOperation::Delete, key), execute).await
    }

    async fn list(&self, prefix: &str, cursor: Option<&str>, limit: usize) -> Result<Page, StoreError> {
        let cursor = cursor.map(str::to_owned);
        let execute = move |store: MemoryStore, call: StoreCall| async move {
            store.list(&call.key, cursor.as_deref(), limit).await
        };
        self.run_with_fault(build_bodyless_call(StoreOperation::List, prefix), execute).await
    }

    async fn append_log(&self, key: &str, offset: u64, body: Bytes) -> Result<(), StoreError> {
        self.run_with_fault((StoreOperation::Append, key, body), move |store, call| async move {
            store.append_log(&call.key, offset, call.body).await
        })
        .await
    }

    async fn read_log(&self, key: &str, offset: u64, max_bytes: u32) -> Result<Bytes, StoreError> {
        let execute = move |store: MemoryStore, call: StoreCall| async move {
            store.read_log(&call.key, offset, max_bytes).await
        };
        self.run_with_fault(build_bodyless_call(StoreOperation::ReadLog, key), execute).await
    }

    async fn send_message(&self, queue: Queue, text: &str, delay: Duration) -> Result<(), StoreError> {
        let text = text.to_owned();
        let execute =
            move |store: MemoryStore, _| async move { store.send_message(queue, &text, delay).await };
        self.run_with_fault(build_bodyless_call(StoreOperation::Send, queue.get_name()), execute).await
    }

    async fn receive_messages(
        &self,
        queue: Queue,
        limit: usize,
        visibility_timeout: Duration,
    ) -> Result<Vec<Message>, StoreError> {
        let execute = move |store: MemoryStore, _| async move {
            store.receive_messages(queue, limit, visibility_timeout).await
        };
        self.run_with_fault(build_bodyless_call(StoreOperation::Receive, queue.get_name()), execute).await
    }

    async fn acknowledge_message(&self, queue: Queue, message: &Message) -> Result<(), StoreError> {
        let message = message.clone();
        let execute =
            move |store: MemoryStore, _| async move { store.acknowledge_message(queue, &message).await };
        self.run_with_fault(build_bodyless_call(StoreOperation::Acknowledge, queue.get_name()), execute).await
    }

    async fn peek_sent_at(&self, queue: Queue) -> Result<Option<Time>, StoreError> {
        let execute = move |store: MemoryStore, _| async move { store.peek_sent_at(queue).await };
        self.run_with_fault(build_bodyless_call(StoreOperation::Peek, queue.get_name()), execute).await
    }

    async fn get_queue_depth(&self, queue: Queue) -> Result<u64, StoreError> {
        let execute = move |store: MemoryStore, _| async move { store.get_queue_depth(queue).await };
        self.run_with_fault(build_bodyless_call(StoreOperation::Peek, queue.get_name()), execute).await
    }

    async fn wait_for_message(&self, queue: Queue) {
        self.memory_store.wait_for_message(queue).await;
    }

    fn is_shared(&self) -> bool {
        !self.state.lock().is_exclusive
    }
}
