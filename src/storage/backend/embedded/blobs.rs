use bytes::Bytes;
use rusqlite::blob::ZeroBlob;
use rusqlite::{Connection, MAIN_DB, OptionalExtension, Result, Row};

use super::{generate_tag, to_sql_integer};
use crate::storage::backend::{Entry, Page, ReadResult, StoreError, Version};

/// SQLite loads a whole row to read any part of it, so a long append is split into rows of this size.
const MAX_LOG_ROW_BYTES: usize = 32 << 10;
/// SQLite copies a value that a statement reads or writes, so a larger body uses incremental blob I/O.
const MAX_COPIED_BYTES: u32 = 256 << 10;

enum StoredObject {
    Blob { id: i64, version: Version },
    Log { id: i64, length: i64 },
}

fn find_object(db: &Connection, key: &str) -> Result<Option<StoredObject>> {
    let parse_row = |row: &Row| {
        Ok(match row.get(1)? {
            Some(version) => StoredObject::Blob { id: row.get(0)?, version: Version(version) },
            None => StoredObject::Log { id: row.get(0)?, length: row.get(2)? },
        })
    };
    db.prepare_cached("SELECT id, version, length FROM objects WHERE key = ?")?
        .query_row([key], parse_row)
        .optional()
}

pub fn has_object(db: &Connection, key: &str) -> Result<bool> {
    Ok(find_object(db, key)?.is_some())
}

/// The size of the blob `key`, or 0 if [`get_blob`] would return no body. Does not load the body.
pub fn get_blob_size(db: &Connection, key: &str, cached_version: Option<&Version>) -> Result<usize> {
    let mut select = db.prepare_cached(
        "SELECT length(bytes) FROM objects JOIN bodies ON object = id WHERE key = ? AND version IS NOT ?",
    )?;
    let size = select.query_row((key, cached_version.map(|version| &version.0)), |row| row.get::<_, u32>(0));
    Ok(size.optional()?.unwrap_or(0) as usize)
}

pub fn get_blob(db: &Connection, key: &str, cached_version: Option<&Version>) -> Result<ReadResult> {
    let Some(StoredObject::Blob { id, version }) = find_object(db, key)? else {
        return Ok(ReadResult::Missing);
    };
    if Some(&version) == cached_version {
        return Ok(ReadResult::Unchanged);
    }
    Ok(ReadResult::Found(read_body(db, id)?.into(), version))
}

fn read_body(db: &Connection, id: i64) -> Result<Vec<u8>> {
    let mut select =
        db.prepare_cached("SELECT iif(length(bytes) <= ?, bytes, NULL) FROM bodies WHERE object = ?")?;
    if let Some(body) = select.query_row((MAX_COPIED_BYTES, id), |row| row.get(0))? {
        return Ok(body);
    }
    let blob = db.blob_open(MAIN_DB, "bodies", "bytes", id, true)?;
    let mut body = vec![0; blob.len()];
    blob.read_at_exact(&mut body, 0)?;
    Ok(body)
}

/// `sql` takes the body and then `id` as its parameters.
fn write_body(db: &Connection, sql: &str, id: i64, body: &[u8]) -> Result<()> {
    let mut statement = db.prepare_cached(sql)?;
    if body.len() <= MAX_COPIED_BYTES as usize {
        return statement.execute((body, id)).map(drop);
    }
    statement.execute((ZeroBlob(body.len() as u64), id))?;
    let mut blob = db.blob_open(MAIN_DB, "bodies", "bytes", id, false)?;
    blob.write_at(body, 0)?;
    blob.close()
}

pub fn put_blob(
    db: &Connection,
    key: &str,
    body: &[u8],
    metadata: &str,
    precondition: impl Fn(Option<&Version>) -> bool,
) -> Result<Result<Version, StoreError>> {
    let existing_id = match find_object(db, key)? {
        None if precondition(None) => None,
        Some(StoredObject::Blob { id, version }) if precondition(Some(&version)) => Some(id),
        _ => return Ok(Err(StoreError::Conflict)),
    };
    let version = generate_tag();
    if let Some(id) = existing_id {
        db.prepare_cached("UPDATE objects SET version = ?, label = ? WHERE id = ?")?
            .execute((&version, metadata, id))?;
        write_body(db, "UPDATE bodies SET bytes = ? WHERE object = ?", id, body)?;
    } else {
        let id = db
            .prepare_cached("INSERT INTO objects (key, version, label) VALUES (?, ?, ?)")?
            .insert((key, &version, metadata))?;
        write_body(db, "INSERT INTO bodies (bytes, object) VALUES (?, ?)", id, body)?;
    }
    Ok(Ok(Version(version)))
}

pub fn delete_object(db: &Connection, key: &str) -> Result<()> {
    db.prepare_cached("DELETE FROM objects WHERE key = ?")?.execute([key]).map(drop)
}

pub fn list_objects(db: &Connection, prefix: &str, start_key: &str, limit: usize) -> Result<Page> {
    let mut select = db.prepare_cached("SELECT key, label FROM objects WHERE key >= ? ORDER BY key")?;
    let mut page = Page::default();
    for entry in select.query_map([start_key], |row| Ok(Entry { key: row.get(0)?, metadata: row.get(1)? }))? {
        let entry = entry?;
        if !entry.key.starts_with(prefix) {
            break;
        }
        if page.entries.len() == limit {
            page.next_cursor = Some(entry.key);
            break;
        }
        page.entries.push(entry);
    }
    Ok(page)
}

pub fn append_log(db: &Connection, key: &str, offset: u64, body: &[u8]) -> Result<Result<(), StoreError>> {
    let id = match find_object(db, key)? {
        Some(StoredObject::Log { id, length }) if length == to_sql_integer(offset) => id,
        None if offset == 0 => {
            db.prepare_cached("INSERT INTO objects (key, length, label) VALUES (?, 0, '')")?.insert([key])?
        }
        _ => return Ok(Err(StoreError::Conflict)),
    };
    let mut end_offset = to_sql_integer(offset);
    for chunk in body.chunks(MAX_LOG_ROW_BYTES) {
        end_offset += to_sql_integer(chunk.len() as u64);
        db.prepare_cached("INSERT INTO chunks VALUES (?, ?, ?)")?.execute((id, end_offset, chunk))?;
    }
    db.prepare_cached("UPDATE objects SET length = ? WHERE id = ?")?.execute((end_offset, id))?;
    Ok(Ok(()))
}

pub fn read_log(db: &Connection, key: &str, offset: u64, max_bytes: usize) -> Result<Bytes> {
    let Some(StoredObject::Log { id, .. }) = find_object(db, key)? else { return Ok(Bytes::new()) };
    let mut select = db.prepare_cached(
        "SELECT substr(bytes, -min(stop - ?2, length(bytes))) FROM chunks
         WHERE object = ?1 AND stop > ?2 ORDER BY stop",
    )?;
    let mut rows = select.query((id, to_sql_integer(offset)))?;
    let mut log_bytes = Vec::new();
    while log_bytes.len() < max_bytes
        && let Some(row) = rows.next()?
    {
        let chunk_bytes = row.get_ref(0)?.as_blob()?;
        log_bytes.extend_from_slice(&chunk_bytes[..chunk_bytes.len().min(max_bytes - log_bytes.len())]);
    }
    Ok(log_bytes.into())
}
