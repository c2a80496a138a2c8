# Gives a target the function embedded_file() of kernels/prelude.h. The build runs this same file as a script.

if(CMAKE_SCRIPT_MODE_FILE)
  set(entries "")
  foreach(name IN LISTS NAMES)
    file(READ ${FOLDER}/${name} text)
    string(APPEND entries "  if (name == \"${name}\") return R\"embedded(${text})embedded\"sv;\n")
  endforeach()
  file(WRITE ${OUTPUT} "#include \"ir/error.h\"
#include \"kernels/prelude.h\"

std::string_view cupola::embedded_file(std::string_view name) {
  using namespace std::string_view_literals;
${entries}  bug(\"no helper file is named {}\", name);
}
")
  return()
endif()

# The arguments after `folder` are patterns below it.
function(cupola_embed target folder)
  list(TRANSFORM ARGN PREPEND ${folder}/ OUTPUT_VARIABLE patterns)
  file(GLOB paths CONFIGURE_DEPENDS ${patterns})
  file(GLOB names RELATIVE ${folder} ${patterns})
  set(output ${PROJECT_BINARY_DIR}/embedded_files.cpp)
  add_custom_command(
    OUTPUT ${output}
    COMMAND ${CMAKE_COMMAND} -DFOLDER=${folder} "-DNAMES=${names}" -DOUTPUT=${output}
            -P ${CMAKE_CURRENT_FUNCTION_LIST_FILE}
    DEPENDS ${paths} ${CMAKE_CURRENT_FUNCTION_LIST_FILE}
    COMMENT "Embedding the kernels' helper files"
    VERBATIM)
  target_sources(${target} PRIVATE ${output})
endfunction()
