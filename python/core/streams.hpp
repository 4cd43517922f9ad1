// What the extension asks of CUDA's driver itself. Each function comes after a call of the library
// on the stream, which has loaded the driver.
#pragma once

namespace tutti::python {

// Whether work on the stream goes into a graph. Nothing may wait for such a stream.
bool is_capturing(void* stream);
void synchronize_stream(void* stream);

}  // namespace tutti::python
