// Text in columns.
#pragma once

#include <string>
#include <vector>

namespace tutti::info {

using Row = std::vector<std::string>;

// The first row is the heading. Control characters in a cell are escaped.
std::string format_table(std::vector<Row> rows);
void print_table(std::vector<Row> rows);

}  // namespace tutti::info
