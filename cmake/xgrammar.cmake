# Builds XGrammar's C++ library from its makers' source package, as dynamo_xgrammar. Its headers are in
# xgrammar_includes. It needs two logging functions, which text/grammar/grammar_compiler.cpp defines.
set(DYNAMO_XGRAMMAR_ARCHIVE "" CACHE FILEPATH "XGrammar's source package, for a build that downloads nothing")

# Changes the one place in the variable `converter` that reads `before`.
function(dynamo_amend_xgrammar before after)
  string(FIND "${converter}" "${before}" first)
  string(FIND "${converter}" "${before}" last REVERSE)
  if(first EQUAL -1 OR NOT first EQUAL last)
    message(FATAL_ERROR "XGrammar's schema converter does not have this text exactly once: ${before}")
  endif()
  string(REPLACE "${before}" "${after}" converter "${converter}")
  set(converter "${converter}" PARENT_SCOPE)
endfunction()

block(PROPAGATE xgrammar_includes)
  set(version 0.2.9)
  set(sha256 87b466bca2475e29bb0323abc62c6c33cbcbcff47e5fb800a3e2099ac9620b90)
  set(name xgrammar-${version})
  set(root ${PROJECT_BINARY_DIR}/${name})

  if(NOT EXISTS ${root}/${sha256})
    set(archive ${DYNAMO_XGRAMMAR_ARCHIVE})
    if(NOT archive)
      set(archive ${PROJECT_BINARY_DIR}/${name}.tar.gz)
      if(PROJECT_IS_TOP_LEVEL)
        set(archive ${PROJECT_SOURCE_DIR}/.cache/${name}.tar.gz)
      endif()
      # The script uses pip's internals, so Debian's pip, which it is known to work with, is the second try.
      foreach(python python3 /usr/bin/python3)
        if(NOT EXISTS ${archive})
          execute_process(COMMAND ${python} -B ${CMAKE_CURRENT_LIST_DIR}/../scripts/fetch_source_package.py
            xgrammar ${version} ${sha256} ${archive} ERROR_VARIABLE problem)
        endif()
      endforeach()
    endif()
    if(NOT EXISTS ${archive})
      message(FATAL_ERROR "${archive} is missing. Install python3-pip, or download ${name}.tar.gz and pass "
        "-DDYNAMO_XGRAMMAR_ARCHIVE=FILE.\n${problem}")
    endif()
    file(SHA256 ${archive} found)
    if(NOT found STREQUAL sha256)
      message(FATAL_ERROR "${archive} has the SHA-256 ${found}, not ${sha256}")
    endif()
    file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${PROJECT_BINARY_DIR} PATTERNS ${name}/cpp ${name}/include
      ${name}/3rdparty/picojson ${name}/3rdparty/dlpack/include ${name}/LICENSE ${name}/NOTICE)
    file(TOUCH ${root}/${sha256})
  endif()

  # These keep it from allowing text that JSON parsers refuse.
  file(READ ${root}/cpp/json_schema_converter.cc converter)
  # Control characters in a string of bounded length.
  dynamo_amend_xgrammar([=[AddCharacterClass({{'"', '"'}, {'\\', '\\'}, {'\r', '\r'}, {'\n', '\n'}}, true)]=]
    [=[AddCharacterClass({{0, 0x1f}, {'"', '"'}, {'\\', '\\'}}, true)]=])
  # Half of a surrogate pair.
  set(hex "[0-9a-fA-F]")
  set(escape "u([0-9a-cA-CefEF]${hex}|[dD][0-7]|[dD][89abAB]${hex}${hex}\\\\u[dD][c-fC-F])${hex}${hex}")
  dynamo_amend_xgrammar("{escaped_character, unicode_escape}"
    "{escaped_character, RegexExpression(R\"(${escape})\", false, true)}")
  # An exponent beyond the range of a double.
  dynamo_amend_xgrammar("{'-', '-'}})}),\n            one_or_more_digits}"
    "{'-', '-'}})}), Repeat(rule_name + \"_exponent\", builder_.AddCharacterClass({{'0', '9'}}), 1, 2)}")
  # Its fallback for difficult patterns lets quotes into the string.
  dynamo_amend_xgrammar("return AddSubGrammar(Grammar::FromEBNF(RegexToEBNF(regex)))"
    "XGRAMMAR_CHECK(!json_string) << \"a pattern is not supported\";
    return AddSubGrammar(Grammar::FromEBNF(RegexToEBNF(regex)))")
  # Another source has this name too.
  string(REPLACE kStringCacheKey kXMLStringCacheKey converter "${converter}")
  file(WRITE ${root}/cpp/amended.new "${converter}")
  file(COPY_FILE ${root}/cpp/amended.new ${root}/cpp/amended_converter.cc ONLY_IF_DIFFERENT)

  # What runs for each token of the vocabulary is optimised. What runs once for a schema is not worth the build time.
  set(hot earley_parser grammar_compiler grammar_matcher tokenizer_info)
  list(TRANSFORM hot REPLACE ".+" "${root}/cpp/\\0.cc")
  file(GLOB cold ${root}/cpp/*.cc ${root}/cpp/converter_ext/*.cc ${root}/cpp/support/*.cc)
  list(REMOVE_ITEM cold ${hot} ${root}/cpp/json_schema_converter.cc)
  foreach(unit hot cold)
    list(TRANSFORM ${unit} REPLACE "^.*/${name}/(cpp/.*)$" "#include \"\\1\"\n" OUTPUT_VARIABLE lines)
    string(JOIN "" text ${lines})
    file(CONFIGURE OUTPUT ${root}/${unit}.cc CONTENT "${text}")
  endforeach()
  set_source_files_properties(${root}/hot.cc PROPERTIES COMPILE_OPTIONS -O1)
  set_source_files_properties(${root}/cold.cc PROPERTIES COMPILE_OPTIONS -O0)

  # The linker keeps the first copy of an inline function, so the optimised unit comes first.
  add_library(dynamo_xgrammar STATIC ${root}/hot.cc ${root}/cold.cc)
  set_target_properties(dynamo_xgrammar PROPERTIES
    CXX_STANDARD 17 COMPILE_OPTIONS "-w;-g0" EXPORT_COMPILE_COMMANDS OFF UNITY_BUILD OFF)
  set(xgrammar_includes ${root}/include ${root}/3rdparty/dlpack/include)
  target_include_directories(dynamo_xgrammar PRIVATE ${xgrammar_includes} ${root}/3rdparty/picojson)
  target_compile_definitions(dynamo_xgrammar PRIVATE XGRAMMAR_LOG_CUSTOMIZE=1 XGRAMMAR_ENABLE_CPPTRACE=0)
endblock()
