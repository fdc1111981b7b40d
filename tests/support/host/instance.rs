//! One instance: a host process and its handler.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::config::Trigger;
use super::frontend::HttpInstance;
use super::handler::Handler;
use super::listener::QueueListener;
use super::{HostState, QueueAccount, invocation};

#[derive(Clone, Debug)]
pub enum Role {
    /// Runs every HTTP function.
    Http,
    /// Runs the named queue and timer functions.
    Functions(Vec<String>),
}

impl Role {
    pub fn from_functions(names: &[&str]) -> Role {
        Role::Functions(names.iter().map(|name| (*name).to_owned()).collect())
    }
}

/// Dropping an `Instance` has the effect of [`Instance::kill_instance`].
pub struct Instance {
    state: Arc<InstanceState>,
    role: Role,
}

pub(super) struct InstanceState {
    pub host: Arc<HostState>,
    pub handler: Handler,
    pub stop_token: CancellationToken,
}

impl InstanceState {
    /// Spawns `future`, which is never polled after the instance stops.
    pub fn spawn<T: Send + 'static>(
        &self,
        future: impl Future<Output = T> + Send + 'static,
    ) -> tokio::task::JoinHandle<Option<T>> {
        let stop_token = self.stop_token.clone();
        tokio::spawn(async move {
            tokio::select! {
                biased;
                () = stop_token.cancelled() => None,
                output = future => Some(output),
            }
        })
    }
}

impl Instance {
    pub(super) async fn start(host: Arc<HostState>, role: Role) -> Result<Instance> {
        let stop_token = CancellationToken::new();
        let handler = Handler::start(host.clone(), stop_token.clone())?;
        let state = Arc::new(InstanceState { host: host.clone(), handler, stop_token });
        let instance = Instance { state: state.clone(), role };
        let describe_violations = || format!("{:?}", host.log.list_violations());
        state.handler.wait_until_ready().await.with_context(describe_violations)?;
        match &instance.role {
            Role::Http => host.http_instances.lock().add(HttpInstance::new(state)?),
            Role::Functions(names) => names.iter().try_for_each(|name| instance.start_listener(name))?,
        }
        Ok(instance)
    }

    fn start_listener(&self, function: &str) -> Result<()> {
        let HostState { options, config, .. } = &*self.state.host;
        match &config.get_function(function)?.trigger {
            Trigger::Queue { name } => {
                let connection_string =
                    options.host_connection_string.as_deref().or(options.get_setting("AzureWebJobsStorage"));
                let account = QueueAccount::new(
                    connection_string.context("a queue trigger requires AzureWebJobsStorage")?,
                )?;
                let (queue, poison_queue) =
                    (account.get_queue(name)?, account.get_queue(&format!("{name}-poison"))?);
                let listener = QueueListener {
                    instance: self.state.clone(),
                    function: function.to_owned(),
                    queue,
                    poison_queue,
                };
                self.state.spawn(Arc::new(listener).run());
            }
            Trigger::Timer => {}
            Trigger::Http { .. } => bail!("function {function} requires Role::Http"),
        }
        Ok(())
    }

    /// Invokes the timer function `function` and waits for completion. The emulator runs no timer schedules.
    pub async fn fire_timer(&self, function: &str) -> Result<()> {
        ensure!(
            matches!(&self.role, Role::Functions(names) if names.iter().any(|name| name == function))
                && matches!(self.state.host.config.get_function(function)?.trigger, Trigger::Timer),
            "this instance does not run timer function {function}"
        );
        let timer_info =
            json!({"Schedule": {"AdjustForDST": true}, "ScheduleStatus": null, "IsPastDue": false});
        invocation::invoke_with_envelope(&self.state, function, timer_info, json!({})).await
    }

    /// Waits for a restart in progress. Fails if the instance has stopped.
    pub async fn get_handler_pid(&self) -> Result<u32> {
        Ok(self.state.handler.wait_until_ready().await?.pid)
    }

    /// Sends SIGKILL to the handler only, so that open invocations fail. Returns when the new handler is
    /// ready. Does not count towards `MAX_HANDLER_FAILURES`.
    pub async fn kill_handler(&self) -> Result<()> {
        self.state.handler.wait_until_ready().await?.kill_token.cancel();
        self.state.handler.wait_until_ready().await.map(drop)
    }

    /// Kills the host and the handler. Messages in progress are not released, so they stay invisible.
    pub async fn kill_instance(&self) {
        self.state.stop_token.cancel();
        self.state.handler.wait_for_stop().await;
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        self.state.stop_token.cancel();
    }
}
