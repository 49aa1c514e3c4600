#include <algorithm>
#include <array>
#include <csetjmp>
#include <cstdio>

// jpeglib.h needs <cstdio> before it, and jerror.h needs jpeglib.h's settings.
#include <jpeglib.h>

#include <jerror.h>

#include "media/decoding/codecs.hpp"

namespace dynamo::media {
namespace {

using namespace std::string_view_literals;

/// Encoders write about ten. Each is a pass over the whole image, and can take only a few bytes of the file.
constexpr int max_scans = 100;

/// libjpeg reports errors by a jump, so nothing between `attempt` and the library may need destroying.
class jpeg_reader {
public:
  explicit jpeg_reader(std::string_view file) : file_{file} {
    info_.err = jpeg_std_error(&errors_);
    info_.client_data = this;
    errors_.error_exit = on_error;
    errors_.emit_message = on_message;
  }
  jpeg_reader(const jpeg_reader&) = delete;
  jpeg_reader& operator=(const jpeg_reader&) = delete;
  ~jpeg_reader() { jpeg_destroy_decompress(&info_); }

  absl::StatusOr<stored_image> read(const decode_options& options) {
    if (!attempt(&jpeg_reader::read_header))
      return failure();
    DYNAMO_RETURN_IF_ERROR(check_declared_size(info_.image_width, info_.image_height, options));
    result_.image.size = {static_cast<int>(info_.image_width), static_cast<int>(info_.image_height)};
    result_.image.pixels.resize(std::size_t{3} * info_.image_width * info_.image_height);
    if (info_.out_color_space == JCS_CMYK)
      inks_.resize(std::size_t{4} * info_.image_width);
    if (!attempt(&jpeg_reader::read_pixels))
      return failure();
    return std::move(result_);
  }

private:
  [[gnu::noinline]] bool attempt(void (jpeg_reader::*step)()) {
    if (setjmp(escape_) != 0)
      return false;
    (this->*step)();
    return true;
  }

  void read_header() {
    jpeg_create_decompress(&info_);
    info_.progress = &progress_;
    jpeg_mem_src(&info_, reinterpret_cast<const unsigned char*>(file_.data()), file_.size());
    jpeg_set_marker_processor(&info_, JPEG_APP0 + 1, on_metadata);
    jpeg_read_header(&info_, TRUE);
    if (info_.out_color_space != JCS_CMYK)
      info_.out_color_space = JCS_RGB;
    may_lack_end_marker_ = !info_.arith_code && !jpeg_has_multiple_scans(&info_);
  }

  void read_pixels() {
    jpeg_start_decompress(&info_);
    const std::size_t width = info_.output_width;
    while (info_.output_scanline < info_.output_height) {
      std::uint8_t* out = &result_.image.pixels[3 * width * info_.output_scanline];
      JSAMPROW row = inks_.empty() ? out : inks_.data();
      jpeg_read_scanlines(&info_, &row, 1);
      // Inks are stored inverted, as Adobe's programs write them.
      for (std::size_t at = 0; at < inks_.size(); at += 4)
        for (int channel = 0; channel < 3; ++channel)
          *out++ = (row[at + channel] * row[at + 3] + 127) / 255;
    }
  }

  absl::Status failure() const {
    if (info_.input_scan_number > max_scans)
      return invalid("is a JPEG file with more than the limit of {} scans", max_scans);
    if (ran_out_)
      return invalid("is a truncated JPEG file");
    const bool unsupported = errors_.msg_code == JERR_BAD_PRECISION || errors_.msg_code == JERR_SOF_UNSUPPORTED ||
                             errors_.msg_code == JERR_CONVERSION_NOTIMPL;
    return invalid("is {} JPEG file ({})", unsupported ? "an unsupported kind of" : "a damaged", message_.data());
  }

  static jpeg_reader& of(j_common_ptr info) { return *static_cast<jpeg_reader*>(info->client_data); }

  [[noreturn]] static void on_error(j_common_ptr info) {
    info->err->format_message(info, of(info).message_.data());
    std::longjmp(of(info).escape_, 1);
  }

  /// The library would make up the pixels that are missing. Oddities that lose none are let through.
  static void on_message(j_common_ptr info, int level) {
    if (level >= 0)
      return;
    switch (info->err->msg_code) {
      case JWRN_JPEG_EOF:
        of(info).ran_out_ = true;
        if (!of(info).may_lack_end_marker_)
          on_error(info);
        return;
      case JWRN_ADOBE_XFORM:
      case JWRN_EXTRANEOUS_DATA:
      case JWRN_JFIF_MAJOR:
      case JWRN_NOT_SEQUENTIAL:
        return;
      default:
        on_error(info);
    }
  }

  static void on_progress(j_common_ptr info) {
    if (of(info).info_.input_scan_number > max_scans)
      std::longjmp(of(info).escape_, 1);
  }

  /// jpeg_save_markers would copy them, in time that is quadratic in their number.
  static boolean on_metadata(j_decompress_ptr info) {
    auto& self = *static_cast<jpeg_reader*>(info->client_data);
    const auto* bytes = info->src->next_input_byte;
    const std::size_t length = info->src->bytes_in_buffer < 2 ? 2 : std::max(2, bytes[0] << 8 | bytes[1]);
    if (length > info->src->bytes_in_buffer) {
      self.ran_out_ = true;
      std::longjmp(self.escape_, 1);
    }
    const std::string_view content{reinterpret_cast<const char*>(bytes) + 2, length - 2};
    if (content.starts_with("Exif\0\0"sv) && self.result_.exif.empty())
      self.result_.exif = content;
    else if (content.starts_with("http://ns.adobe.com/xap/1.0/\0"sv))
      self.result_.xmp = content;
    info->src->next_input_byte += length;
    info->src->bytes_in_buffer -= length;
    return TRUE;
  }

  std::string_view file_;
  jpeg_decompress_struct info_{};
  jpeg_error_mgr errors_{};
  jpeg_progress_mgr progress_{.progress_monitor = on_progress};
  std::jmp_buf escape_{};
  std::array<char, JMSG_LENGTH_MAX> message_{};
  bool ran_out_ = false;
  bool may_lack_end_marker_ = false;  // Only in a single Huffman scan does the library notice missing data itself.
  std::vector<std::uint8_t> inks_;    // One row, if the file is CMYK.
  stored_image result_;
};

}  // namespace

absl::StatusOr<stored_image> decode_jpeg(std::string_view file, const decode_options& options) {
  return jpeg_reader{file}.read(options);
}

}  // namespace dynamo::media
