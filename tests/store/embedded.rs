use std::fs;
use std::path::Path;

use futures::FutureExt;
use outlast::storage::EmbeddedStore;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::conformance::{
    HOUR, JOB_QUEUE, NO_DELAY, TEST_TIMEOUT, read_blob, receive_message_texts, suite, write_blob,
};
use crate::support::prelude::*;

fn create_store() -> (EmbeddedStore, TempDir) {
    let directory = TempDir::new().unwrap();
    (EmbeddedStore::open(directory.path()).unwrap(), directory)
}

suite!(
    #[tokio::test]
    create_store()
);

fn acquire_write_lock(directory: &Path) -> rusqlite::Connection {
    let db = rusqlite::Connection::open(directory.join("outlast.db")).unwrap();
    db.execute_batch("BEGIN IMMEDIATE").unwrap();
    db
}

fn format_open_error(result: anyhow::Result<EmbeddedStore>) -> String {
    format!("{:#}", result.err().expect("expected opening the store to fail"))
}

fn list_files(directory: &Path) -> impl Iterator<Item = fs::DirEntry> {
    fs::read_dir(directory).unwrap().map(Result::unwrap)
}

fn is_on_disk(directory: &Path, text: &str) -> bool {
    list_files(directory).any(|file| String::from_utf8_lossy(&fs::read(file.path()).unwrap()).contains(text))
}

#[tokio::test]
async fn crash_recovery_preserves_data_and_releases_only_received_messages() {
    let (store, directory) = create_store();
    store.send_message(JOB_QUEUE, "done", NO_DELAY).await.unwrap();
    store.send_message(JOB_QUEUE, "in progress", NO_DELAY).await.unwrap();
    store.send_message(JOB_QUEUE, "delayed", HOUR).await.unwrap();
    let messages = store.receive_messages(JOB_QUEUE, 2, HOUR).await.unwrap();
    store.acknowledge_message(JOB_QUEUE, &messages[0]).await.unwrap();
    store.append_log("log", 0, "text".into()).await.unwrap();
    let version = write_blob(&store, "job", "body").await;

    // Copy the files of an open store to simulate a crash. The lock prevents WAL truncation during the copy.
    let _write_lock = acquire_write_lock(directory.path());
    let snapshot_directory = TempDir::new().unwrap();
    for name in ["outlast.db-wal", "outlast.db"] {
        fs::copy(directory.path().join(name), snapshot_directory.path().join(name)).unwrap();
    }
    let store = EmbeddedStore::open(snapshot_directory.path()).unwrap();

    assert_eq!(read_blob(&store, "job").await, Some(("body".into(), version)));
    assert_eq!(store.read_log("log", 0, u32::MAX).await.unwrap(), "text");
    timeout(TEST_TIMEOUT, store.wait_for_message(JOB_QUEUE)).await.unwrap();
    assert_eq!(receive_message_texts(&store, JOB_QUEUE).await, ["in progress"]);
    assert_eq!(store.get_queue_depth(JOB_QUEUE).await.unwrap(), 2);
}

#[test]
fn data_directory_lock_is_exclusive() {
    let (first_store, directory) = create_store();
    assert!(!first_store.is_shared());
    let error = format_open_error(EmbeddedStore::open(directory.path()));
    assert!(error.contains("another `outlast serve`"), "{error}");
    assert!(error.contains(directory.path().to_str().unwrap()), "{error}");
    drop(first_store);
    EmbeddedStore::open(directory.path()).unwrap();
}

#[tokio::test]
async fn open_shared_does_not_affect_running_server() {
    let (server_store, directory) = create_store();
    server_store.send_message(JOB_QUEUE, "in progress", NO_DELAY).await.unwrap();
    assert_eq!(receive_message_texts(&server_store, JOB_QUEUE).await, ["in progress"]);

    let shared_store = EmbeddedStore::open_shared(directory.path()).unwrap();
    let version = write_blob(&server_store, "job", "body").await;

    assert!(shared_store.is_shared());
    assert_eq!(read_blob(&shared_store, "job").await, Some(("body".into(), version)));
    drop(shared_store);
    assert!(receive_message_texts(&server_store, JOB_QUEUE).await.is_empty());
}

#[test]
fn opening_missing_data_directory_creates_no_files() {
    let directory = TempDir::new().unwrap();
    for path in [directory.path(), &directory.path().join("typo")] {
        assert!(format_open_error(EmbeddedStore::open_shared(path)).contains("contains no outlast.db"));
    }
    assert_eq!(list_files(directory.path()).count(), 0);
}

#[test]
fn newer_schema_or_non_database_file_is_rejected() {
    let (store, directory) = create_store();
    drop(store);
    let db_path = directory.path().join("outlast.db");
    rusqlite::Connection::open(&db_path).unwrap().pragma_update(None, "user_version", 99).unwrap();
    assert!(format_open_error(EmbeddedStore::open(directory.path())).contains("format 99"));

    fs::write(&db_path, "some notes\n".repeat(100)).unwrap();
    assert!(format_open_error(EmbeddedStore::open(directory.path())).contains("not a database"));
}

#[cfg(unix)]
#[tokio::test]
async fn files_are_accessible_only_to_owner() {
    use std::os::unix::fs::MetadataExt;
    let parent_directory = TempDir::new().unwrap();
    let directory = parent_directory.path().join("new/data");
    let store = EmbeddedStore::open(&directory).unwrap();
    write_blob(&store, "job", "body").await;

    assert_eq!(directory.metadata().unwrap().mode() & 0o777, 0o700);
    let modes = list_files(&directory).map(|file| file.metadata().unwrap().mode() & 0o777);
    assert_eq!(modes.collect::<Vec<_>>(), [0o600; 4]);
}

#[tokio::test]
async fn deleted_content_is_erased_from_all_files() {
    let (store, directory) = create_store();
    let store = &store;
    let mut rng = StdRng::seed_from_u64(7);
    let is_private = |job_index: usize| job_index.is_multiple_of(3);
    // Resizing records makes SQLite move adjacent rows between pages.
    for round_index in 0..8 {
        let writes = (0..300).map(|job_index| {
            let word = if is_private(job_index) { "private " } else { "public. " };
            let body = word.repeat(rng.random_range(1..[40, 200, 900][job_index / 100]));
            async move {
                write_blob(store, &format!("job/{job_index}"), body).await;
                store
                    .append_log(&format!("log/{job_index}"), round_index * 80, word.repeat(10).into())
                    .await
                    .unwrap();
            }
        });
        join_all(writes).await;
    }
    assert!(is_on_disk(directory.path(), "private"));

    let private_job_indexes = (0..300).filter(|&job_index| is_private(job_index));
    let keys: Vec<_> = private_job_indexes
        .flat_map(|job_index| [format!("job/{job_index}"), format!("log/{job_index}")])
        .collect();
    join_all(keys.iter().map(|key| async { store.delete(key).await.unwrap() })).await;

    assert!(!is_on_disk(directory.path(), "private"));
}

#[tokio::test]
async fn overwritten_content_is_erased_without_further_calls() {
    let (store, directory) = create_store();
    write_blob(&store, "job", "private ".repeat(2000)).await;
    write_blob(&store, "job", "erased").await;
    let wait_until_erased = async {
        while is_on_disk(directory.path(), "private") {
            sleep(Duration::from_millis(100)).await;
        }
    };
    timeout(TEST_TIMEOUT, wait_until_erased).await.expect("overwritten content is still on disk");
}

#[tokio::test]
async fn consumer_is_not_woken_without_visible_message() {
    let (store, _directory) = create_store();
    store.send_message(JOB_QUEUE, "later", HOUR).await.unwrap();
    store.send_message(Queue::Bulk, "elsewhere", NO_DELAY).await.unwrap();
    assert!(timeout(Duration::from_millis(400), store.wait_for_message(JOB_QUEUE)).await.is_err());
}

#[tokio::test]
async fn canceled_receive_leaves_message_visible() {
    let (store, directory) = create_store();
    store.send_message(JOB_QUEUE, "job", NO_DELAY).await.unwrap();
    let write_lock = acquire_write_lock(directory.path());
    assert!(store.receive_messages(JOB_QUEUE, 1, HOUR).now_or_never().is_none());
    drop(write_lock);
    assert_eq!(receive_message_texts(&store, JOB_QUEUE).await, ["job"]);
}

#[tokio::test]
async fn blob_content_is_correct_after_size_changes() {
    let (store, _directory) = create_store();
    for size in [3 << 20, 10, 1 << 20] {
        let body: Vec<u8> = (0..size).map(|index| (index % 251) as u8).collect();
        write_blob(&store, "job", body.clone()).await;
        assert!(read_blob(&store, "job").await.unwrap().0 == body, "{size}");
    }
}
