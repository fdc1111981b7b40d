-- Bodies are stored separately from keys and listing metadata (`label`), so that a listing never reads them.
CREATE TABLE objects (
    id      INTEGER PRIMARY KEY,
    key     TEXT NOT NULL UNIQUE,
    version TEXT,            -- of a blob; NULL for a log
    length  INTEGER,         -- of a log; NULL for a blob
    label   TEXT NOT NULL
) STRICT;

CREATE TABLE bodies (
    object INTEGER PRIMARY KEY,
    bytes  BLOB NOT NULL
) STRICT;

CREATE TABLE chunks (
    object INTEGER NOT NULL,
    stop   INTEGER NOT NULL, -- the end offset of this chunk in the log
    bytes  BLOB NOT NULL,
    UNIQUE (object, stop)
) STRICT;

CREATE TRIGGER object_deleted AFTER DELETE ON objects BEGIN
    DELETE FROM bodies WHERE object = old.id;
    DELETE FROM chunks WHERE object = old.id;
END;

CREATE TABLE messages (
    id      INTEGER PRIMARY KEY,
    queue   TEXT NOT NULL,
    due     INTEGER NOT NULL, -- the time at which the message becomes visible
    sent_at INTEGER NOT NULL,
    receipt TEXT,             -- of the latest delivery
    text    TEXT NOT NULL
) STRICT;

CREATE INDEX messages_in_order ON messages (queue, due);
CREATE INDEX messages_received ON messages (id) WHERE receipt IS NOT NULL;

CREATE TABLE depths (
    queue TEXT PRIMARY KEY,
    depth INTEGER NOT NULL
) STRICT, WITHOUT ROWID;

CREATE TRIGGER message_sent AFTER INSERT ON messages BEGIN
    INSERT INTO depths VALUES (new.queue, 1) ON CONFLICT DO UPDATE SET depth = depth + 1;
END;

CREATE TRIGGER message_deleted AFTER DELETE ON messages BEGIN
    UPDATE depths SET depth = depth - 1 WHERE queue = old.queue;
END;
