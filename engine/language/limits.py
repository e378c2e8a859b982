"""Size, depth and time limits. Each is above what real machines need, and input that exceeds one is rejected early."""

KIB = 1024
MIB = 1024 * KIB

# Machine files
FILE_BYTES = 4 * MIB  # a machine, an include or a schema
YAML_NODES = 500_000  # after aliases are expanded
NESTING_DEPTH = 100  # levels, in a file or a value
SCHEMA_TYPES = 20_000  # in one block of fields, after `$ref`s are inlined
CALL_DEPTH = 32  # machines calling machines
INCLUDES = 1_000  # in one template, counting those in the files that it includes

# Expressions
INTEGER_DIGITS = 4_000  # of any computed integer; Python itself refuses to print more than 4,300
TEXT_LENGTH = 64 * MIB  # characters of any computed text
LOOP_VALUES = 64 * MIB  # in the accumulators of one loop, counting a shared value once per reference
LIST_LENGTH = 1_000_000  # items from `range`, `*` and similar, and iterations of one template's loops
WORD_FILTER_LENGTH = 4 * MIB  # characters for the filters that process each word; about a million tokens
LINE_FILTER_LENGTH = 16 * MIB  # characters for the filters that process each tag or line; fits any tool's output
YAML_VALUES = 200_000  # passed to `to_yaml`
CSV_CELLS = 10_000_000  # passed to `to_csv`
JSON_BRACKETS = 4_000_000  # `[` and `{` in the text passed to `from_json`
STRIP_CHARACTERS = 128  # in the set that `trim` or `strip` removes
SEARCHED_CHARACTERS = 2_000_000_000  # by one `select('in', text)`: its items times the length of the text
REGEX_SECONDS = 1.0
REGEX_PARTS = 100_000  # with its repetitions expanded; each takes up to a kilobyte

# Runs
INPUT_BYTES = 64 * MIB  # an input read from a file or standard input
HEADER_LINE = 50  # the last line of a table on which its header is searched for
TOOL_OUTPUT_BYTES = 16 * MIB
REPLY_BYTES = 16 * MIB  # one model reply

# Standard tools
GLOB_LENGTH = 1_000  # characters of a pattern
GLOB_ALTERNATIVES = 256  # patterns after brace expansion
ARITHMETIC_LENGTH = 10_000  # characters passed to `calculate`
COMMAND_LENGTH = 128 * KIB  # of a string under a `shell` list; Linux's limit for one argument
SANDBOX_MOUNTS = 2_000  # for one command; bubblewrap accepts 9,000 arguments
ATTACHMENT_BYTES = 10 * MIB  # one image or PDF; as Base64 it is still within a tool's output
DOCUMENT_BYTES = 256 * MIB  # one PDF, Office or HTML file
DOCUMENT_LENGTH = 32 * MIB  # characters of one document, or bytes of a text file that `search` indexes
DOCUMENT_SECONDS = 60  # to extract the text of one document
HTTP_SECONDS = 120  # for a whole request, with its redirects
HTTP_REDIRECTS = 10
SQL_ROWS = 100_000
SQL_SECONDS = 120.0

# MCP servers
MCP_START_SECONDS = 120.0  # to connect, which may include a download by `npx`; and again to list the tools
MCP_IDLE_SECONDS = 600.0  # in a call, with neither a response nor a progress notification
MCP_PAGES = 1_000  # of a list of tools
