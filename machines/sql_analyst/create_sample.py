"""Creates `shop.db`, a small database for `sql_analyst.yaml`, in the current directory."""

import sqlite3
from contextlib import closing

SCRIPT = """
create table products (id integer primary key, name text, price real);
create table orders (id integer primary key, product_id integer references products, quantity integer, day text);
insert into products values (1, 'kettle', 47), (2, 'toaster', 83), (3, 'lamp', 36);
insert into orders values (1, 1, 2, '2027-01-04'), (2, 3, 5, '2027-01-04'), (3, 2, 1, '2027-01-05');
"""

if __name__ == "__main__":
    with closing(sqlite3.connect("shop.db")) as connection:
        connection.executescript(SCRIPT)
