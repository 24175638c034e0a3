-- review.sqlite in format version 1. Every later release must open it. Never change this file.
PRAGMA user_version = 1;
CREATE TABLE classes (name TEXT PRIMARY KEY);
CREATE TABLE subject (kind TEXT NOT NULL, relative_path BLOB NOT NULL, absolute_path BLOB NOT NULL);
CREATE TABLE images (id INTEGER PRIMARY KEY, source BLOB NOT NULL, frame INTEGER, page INTEGER,
    width INTEGER NOT NULL, height INTEGER NOT NULL);
CREATE TABLE boxes (id INTEGER PRIMARY KEY, image INTEGER NOT NULL REFERENCES images, key TEXT NOT NULL,
    status TEXT NOT NULL, class TEXT NOT NULL, x1 REAL NOT NULL, y1 REAL NOT NULL, x2 REAL NOT NULL, y2 REAL NOT NULL,
    origin TEXT NOT NULL, made_by TEXT NOT NULL, severity TEXT, note TEXT NOT NULL, who TEXT NOT NULL,
    time TEXT NOT NULL);
CREATE TABLE checks (id INTEGER PRIMARY KEY, image INTEGER NOT NULL REFERENCES images, checked INTEGER NOT NULL,
    relative_path BLOB NOT NULL, absolute_path BLOB NOT NULL, file_bytes INTEGER NOT NULL, who TEXT NOT NULL,
    time TEXT NOT NULL);

INSERT INTO classes VALUES ('crack'), ('rust');
INSERT INTO images VALUES (1, CAST('flight/a.bmp' AS BLOB), NULL, NULL, 320, 240), (2, CAST('b.mp4' AS BLOB), 7, NULL, 320, 240);
INSERT INTO boxes VALUES
    (1, 1, 'crack 40.0 50.0 80.0 90.5', 'rejected', 'crack', 40, 50, 80, 90.5, 'finding', 'model', NULL, '', 'first', '2027-01-04T10:00:00+00:00'),
    (2, 1, 'crack 40.0 50.0 80.0 90.5', 'accepted', 'rust', 41, 50, 80, 90, 'finding', 'person', 'high', 'flange', 'second', '2027-01-04T10:05:00+00:00'),
    (3, 1, 'drawn 1', 'accepted', 'crack', 1, 2, 30, 40, 'drawn', 'person', NULL, '', 'second', '2027-01-04T10:06:00+00:00'),
    (4, 2, 'rust 1.0 2.0 3.0 4.0', 'rejected', 'rust', 1, 2, 3, 4, 'finding', 'model', NULL, '', 'first', '2027-01-04T10:07:00+00:00');
INSERT INTO checks VALUES
    (1, 1, 1, CAST('../flight/a.bmp' AS BLOB), CAST('/gone/flight/a.bmp' AS BLOB), 230454, 'second', '2027-01-04T10:08:00+00:00');
