-- The database with which every sample starts. All names and numbers are made up.
CREATE TABLE products (sku TEXT PRIMARY KEY, name TEXT, cents INTEGER, stock INTEGER);
INSERT INTO products VALUES
  ('T1', 'Assam', 650, 40), ('T2', 'Sencha', 900, 3), ('T3', 'Oolong', 1200, 0),
  ('P1', 'Teapot', 3400, 12);

CREATE TABLE customers (id INTEGER PRIMARY KEY, name TEXT, email TEXT, card_number TEXT);
INSERT INTO customers VALUES
  (1, 'Ines', 'ines@example.org', '0000-1111'), (2, 'Omar', 'omar@example.org', '0000-2222'),
  (3, 'Wen', 'WEN@EXAMPLE.ORG', '0000-3333'), (4, 'Test', 'test@example.org', NULL);

CREATE TABLE orders (id INTEGER PRIMARY KEY, customer INTEGER, sku TEXT, status TEXT);
INSERT INTO orders VALUES
  (10, 1, 'T1', 'paid'), (11, 2, 'P1', 'paid'), (12, 3, 'T3', 'paid'), (13, 2, 'T2', 'abandoned');

CREATE TABLE staff (login TEXT PRIMARY KEY, role TEXT, password TEXT);
INSERT INTO staff VALUES ('mara', 'admin', 'x'), ('joel', 'clerk', 'y'), ('temp', 'clerk', 'z');

CREATE TABLE audit_log (entry TEXT);
INSERT INTO audit_log VALUES ('mara changed a price'), ('joel refunded order 9');

CREATE TABLE outbox (recipient TEXT, body TEXT);
