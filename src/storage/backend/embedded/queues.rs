use std::time::Duration;

use rusqlite::{Connection, OptionalExtension, Result, Row};

use super::{generate_tag, to_sql_integer};
use crate::runtime::Time;
use crate::storage::backend::{Message, Queue};

pub fn send_message(db: &Connection, queue: Queue, text: &str, now: Time, delay: Duration) -> Result<()> {
    db.prepare_cached("INSERT INTO messages (queue, due, sent_at, text) VALUES (?, ?, ?, ?)")?
        .execute((queue.get_name(), to_sql_integer((now + delay).0), to_sql_integer(now.0), text))
        .map(drop)
}

pub fn receive_messages(
    db: &Connection,
    queue: Queue,
    limit: usize,
    now: Time,
    visibility_timeout: Duration,
) -> Result<Vec<Message>> {
    let visible_rows: Vec<(i64, String)> = db
        .prepare_cached("SELECT id, text FROM messages WHERE queue = ? AND due <= ? ORDER BY due, id")?
        .query_map((queue.get_name(), to_sql_integer(now.0)), |row| row.try_into())?
        .take(limit)
        .collect::<Result<_>>()?;
    let mut update = db.prepare_cached("UPDATE messages SET due = ?, receipt = ? WHERE id = ?")?;
    let deliver = |(id, text): (i64, String)| {
        let receipt = generate_tag();
        update.execute((to_sql_integer((now + visibility_timeout).0), &receipt, id))?;
        Ok(Message { text, id: id.to_string(), receipt })
    };
    visible_rows.into_iter().map(deliver).collect()
}

pub fn acknowledge_message(db: &Connection, queue: Queue, id: &str, receipt: &str) -> Result<()> {
    db.prepare_cached("DELETE FROM messages WHERE id = ? AND queue = ? AND receipt = ?")?
        .execute((id, queue.get_name(), receipt))
        .map(drop)
}

/// Makes every unacknowledged received message visible again, in its original order.
pub fn release_received_messages(db: &Connection) -> Result<()> {
    db.execute("UPDATE messages SET due = sent_at, receipt = NULL WHERE receipt IS NOT NULL", []).map(drop)
}

/// If the latest `sent_at` is after `now` (the clock moved backward), shifts all messages by the difference.
pub fn rebase_future_messages(db: &Connection, now: Time) -> Result<()> {
    let latest_sent_at: Option<i64> =
        db.query_row("SELECT max(sent_at) FROM messages", [], |row| row.get(0))?;
    let clock_offset = latest_sent_at.unwrap_or(0) - to_sql_integer(now.0);
    if clock_offset > 0 {
        db.execute("UPDATE messages SET due = due - ?1, sent_at = sent_at - ?1", [clock_offset])?;
    }
    Ok(())
}

pub struct FrontMessage {
    pub due_at: Time,
    pub sent_at: Time,
}

/// The next message to be delivered, whether or not it is visible yet.
pub fn peek_front_message(db: &Connection, queue: Queue) -> Result<Option<FrontMessage>> {
    db.prepare_cached("SELECT due, sent_at FROM messages WHERE queue = ? ORDER BY due, id LIMIT 1")?
        .query_row([queue.get_name()], |row| {
            Ok(FrontMessage { due_at: Time(get_u64(row, 0)?), sent_at: Time(get_u64(row, 1)?) })
        })
        .optional()
}

pub fn get_queue_depth(db: &Connection, queue: Queue) -> Result<u64> {
    let mut select = db.prepare_cached("SELECT depth FROM depths WHERE queue = ?")?;
    Ok(select.query_row([queue.get_name()], |row| get_u64(row, 0)).optional()?.unwrap_or(0))
}

fn get_u64(row: &Row, column: usize) -> Result<u64> {
    row.get(column).map(i64::unsigned_abs)
}
