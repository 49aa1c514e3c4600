#include <png.h>

#include <csetjmp>
#include <cstring>
#include <limits>
#include <string>

#include "media/decoding/codecs.hpp"

namespace dynamo::media {
namespace {

using namespace std::string_view_literals;

/// libpng is told to skip these chunks, so that it inflates no text. They may also follow the pixels.
void find_png_metadata(std::string_view file, stored_image& result) {
  constexpr std::size_t signature = 8;
  constexpr std::size_t framing = 12;
  for (std::size_t at = signature; at + framing <= file.size();) {
    const std::size_t length = png_get_uint_32(reinterpret_cast<png_const_bytep>(&file[at]));
    const auto type = file.substr(at + 4, 4);
    const auto content = file.substr(at + 8, length);
    if (type == "IEND")
      return;
    if (type == "eXIf")
      result.exif = content;
    else if (type == "iTXt" && content.starts_with("XML:com.adobe.xmp\0\0"sv))
      result.xmp = content;
    at += framing + length;
  }
}

/// libpng reports errors by a jump, so nothing between `attempt` and the library may need destroying.
class png_reader {
public:
  explicit png_reader(std::string_view file) : unread_{file} {
    DYNAMO_ASSERT(png_ != nullptr && info_ != nullptr);
    find_png_metadata(file, result_);
  }
  png_reader(const png_reader&) = delete;
  png_reader& operator=(const png_reader&) = delete;
  ~png_reader() { png_destroy_read_struct(&png_, &info_, nullptr); }

  absl::StatusOr<stored_image> read(const decode_options& options) {
    if (!attempt(&png_reader::read_header))
      return failure();
    const auto width = png_get_image_width(png_, info_);
    const auto height = png_get_image_height(png_, info_);
    DYNAMO_RETURN_IF_ERROR(check_declared_size(width, height, options));
    result_.image.size = {static_cast<int>(width), static_cast<int>(height)};
    if (!attempt(&png_reader::read_pixels))
      return failure();
    if (png_get_channels(png_, info_) == 4)
      blend_on_background(result_.image.pixels, options.background);
    return std::move(result_);
  }

private:
  [[gnu::noinline]] bool attempt(void (png_reader::*step)()) {
    if (setjmp(escape_) != 0)
      return false;
    (this->*step)();
    return true;
  }

  void read_header() {
    png_set_read_fn(png_, this, on_read);
    png_set_user_limits(png_, PNG_UINT_31_MAX, PNG_UINT_31_MAX);
    // Every chunk but those that make up the pixels is skipped, which takes no room whatever its size.
    png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
    png_set_chunk_malloc_max(png_, 0);
    png_read_info(png_, info_);
  }

  void read_pixels() {
    const std::size_t stored_row_bytes = png_get_rowbytes(png_, info_);
    png_set_expand(png_);
    png_set_strip_16(png_);
    png_set_gray_to_rgb(png_);
    const int passes = png_set_interlace_handling(png_);
    png_read_update_info(png_, info_);
    const std::size_t row_bytes = png_get_rowbytes(png_, info_);
    const int height = result_.image.size.height;
    result_.image.pixels.resize(row_bytes * height);
    for (int pass = 0; pass < passes; ++pass)
      for (int y = 0; y < height; ++y) {
        allowance_ = 2 * stored_row_bytes + (64 << 10);
        png_read_row(png_, &result_.image.pixels[y * row_bytes], nullptr);
      }
  }

  absl::Status failure() const {
    return ran_out_ ? invalid("is a truncated PNG file") : invalid("is a damaged PNG file ({})", message_);
  }

  static void on_read(png_structp png, png_bytep out, std::size_t count) {
    auto& self = *static_cast<png_reader*>(png_get_io_ptr(png));
    self.ran_out_ = count > self.unread_.size();
    if (self.ran_out_)
      std::longjmp(self.escape_, 1);
    if ((png_get_io_state(png) & PNG_IO_CHUNK_DATA) != 0) {
      if (count > self.allowance_)
        png_error(png, "far more data than its pixels need");
      self.allowance_ -= count;
    }
    std::memcpy(out, self.unread_.data(), count);
    self.unread_.remove_prefix(count);
  }

  [[noreturn]] static void on_error(png_structp png, png_const_charp message) {
    auto& self = *static_cast<png_reader*>(png_get_error_ptr(png));
    self.message_ = message;
    std::longjmp(self.escape_, 1);
  }

  static void on_warning(png_structp /*png*/, png_const_charp /*message*/) {}

  std::string_view unread_;
  // Bytes for one row. With the last, libpng inflates all that is left, which may be a thousand times the file.
  std::size_t allowance_ = std::numeric_limits<std::size_t>::max();
  std::jmp_buf escape_{};
  std::string message_;
  bool ran_out_ = false;
  stored_image result_;
  png_structp png_ = png_create_read_struct(PNG_LIBPNG_VER_STRING, this, on_error, on_warning);
  png_infop info_ = png_create_info_struct(png_);
};

}  // namespace

absl::StatusOr<stored_image> decode_png(std::string_view file, const decode_options& options) {
  return png_reader{file}.read(options);
}

}  // namespace dynamo::media
