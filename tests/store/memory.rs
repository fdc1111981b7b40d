use outlast::storage::{MAX_MESSAGE_DELAY, MAX_PAGE_SIZE, MemoryStore};

use crate::conformance::{HOUR, JOB_QUEUE, receive_message_texts, suite, write_blob};
use crate::support::prelude::*;

suite!(
    #[tokio::test(start_paused = true)]
    (MemoryStore::new(Clock::from_epoch(Clock::System.now())), ())
);

#[tokio::test(start_paused = true)]
async fn consumer_wakes_exactly_when_message_is_due() {
    let clock = Clock::from_epoch(Time(0));
    let store = MemoryStore::new(clock);
    store.send_message(JOB_QUEUE, "job", 30 * 24 * HOUR).await.unwrap();

    store.wait_for_message(JOB_QUEUE).await;

    assert_eq!(clock.now(), Time(0) + MAX_MESSAGE_DELAY);
    assert_eq!(store.peek_sent_at(JOB_QUEUE).await.unwrap(), Some(Time(0)));
    let message = store.receive_messages(JOB_QUEUE, 1, HOUR).await.unwrap().remove(0);
    store.acknowledge_message(JOB_QUEUE, &message).await.unwrap();
    assert!(timeout(1000 * HOUR, store.wait_for_message(JOB_QUEUE)).await.is_err());
    assert!(receive_message_texts(&store, JOB_QUEUE).await.is_empty());
}

#[tokio::test]
async fn list_returns_at_most_max_page_size_entries() {
    let store = MemoryStore::new(Clock::System);
    for index in 0..=MAX_PAGE_SIZE {
        write_blob(&store, &index.to_string(), "").await;
    }
    let page = store.list("", None, usize::MAX).await.unwrap();
    assert_eq!((page.entries.len(), page.next_cursor.is_some()), (MAX_PAGE_SIZE, true));
}
